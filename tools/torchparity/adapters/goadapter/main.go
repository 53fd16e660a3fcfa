// This program answers torchparity's cases. Put your own block in block.go, then run:
//
//	torchparity review -- go run .
package main

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
)

// Config holds the arguments of PyTorch's constructor, and how the layer is called.
type Config struct {
	Protocol       int     `json:"protocol"`
	Layer          string  `json:"layer"` // "encoder" or "decoder"
	DModel         int     `json:"d_model"`
	NHead          int     `json:"nhead"`
	DimFeedforward int     `json:"dim_feedforward"`
	Activation     string  `json:"activation"` // "relu" or "gelu"
	LayerNormEps   float64 `json:"layer_norm_eps"`
	NormFirst      bool    `json:"norm_first"`
	BatchFirst     bool    `json:"batch_first"`
	Bias           bool    `json:"bias"`
	Dropout        float64 `json:"dropout"`
	Training       bool    `json:"training"`
	Causal         bool    `json:"causal"` // only a hint: the mask itself is among the inputs
	DType          string  `json:"dtype"`  // "float32" or "float64"; "bfloat16" or "float16" only if --set asks
}

// Skip is the error for a case that does not apply to your block. It says why.
type Skip string

func (s Skip) Error() string { return string(s) }

func main() {
	if len(os.Args) != 2 {
		log.Fatal("this program is run by: torchparity review -- PROGRAM")
	}
	entries, err := os.ReadDir(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	for _, entry := range entries {
		if !entry.IsDir() {
			continue
		}
		dir := filepath.Join(os.Args[1], entry.Name())
		if err := answer(dir); err != nil {
			file := "error.txt"
			if errors.As(err, new(Skip)) {
				file = "skip.txt"
			}
			if err := os.WriteFile(filepath.Join(dir, file), []byte(err.Error()), 0o644); err != nil {
				log.Fatal(err)
			}
		}
	}
}

// answer runs the case in dir and writes its outputs. A panic fails this case alone.
//
// With --against, a case has "layer": "reference", and is skipped. To port that model, give Config a field
// for the key "reference", which holds the model's config. Weights and inputs then have the model's own names and
// conventions: its attention_mask is 1 for a token to keep. Answer its logits or last hidden state as "output".
// Any other tensors, under any names, are matched with the model's by value.
func answer(dir string) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v", cause)
		}
	}()
	config, err := readConfig(filepath.Join(dir, "config.json"))
	if err != nil {
		return err
	}
	if binary.Size(Real(0)) == 4 && config.DType == "float64" {
		return Skip("this block computes in float32 only")
	}
	weights, err := readTensors(filepath.Join(dir, "weights.safetensors"))
	if err != nil {
		return err
	}
	inputs, err := readTensors(filepath.Join(dir, "inputs.safetensors"))
	if err != nil {
		return err
	}
	outputs, err := forward(config, weights, inputs)
	if err != nil {
		return err
	}
	return writeTensors(filepath.Join(dir, "outputs.safetensors"), outputs, config.DType)
}

func readConfig(path string) (config Config, err error) {
	raw, err := os.ReadFile(path)
	if err != nil {
		return config, err
	}
	decoder := json.NewDecoder(bytes.NewReader(raw))
	decoder.DisallowUnknownFields() // a further key asks for a variant, which must not be ignored
	if err := decoder.Decode(&config); err != nil {
		return config, Skip(err.Error())
	}
	if config.Protocol != 1 {
		return config, fmt.Errorf("this adapter speaks protocol 1, and the case is in %d", config.Protocol)
	}
	return config, nil
}
