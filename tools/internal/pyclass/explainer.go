package pyclass

import (
	"context"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/scratch"
)

// Explain implements conformance.Explainer.
func (c *Comparison) Explain(_ context.Context, q conformance.Question) (*conformance.Explanation, error) {
	dir, remove, err := scratch.New()
	if err != nil {
		return nil, err
	}
	defer remove()
	answers := tensorfile.Tensors{}
	listed := func(outcomes []conformance.Outcome) (list []request) {
		for _, o := range outcomes {
			answers[o.Case.ID()], answers[o.Case.ID()+".recorded"] = tensorfile.From(o.Output), tensorfile.From(o.Want.Value)
			list = append(list, request{"id": o.Case.ID(), "name": o.Case.Name, "dtype": o.Case.Config.DType, "result": o.Want.Name, "threshold": o.Threshold})
		}
		return list
	}
	in, out := filepath.Join(dir, "answers.safetensors"), filepath.Join(dir, "edited.safetensors")
	asked := request{"do": "explain", "wrong": listed(q.Wrong), "right": listed(q.Right), "suspects": q.Suspects, "answers": in, "out": out}
	if err := tensorfile.Save(in, answers); err != nil {
		return nil, err
	}
	if q.IsOfTies {
		asked["do"] = "find_ties"
		said := &conformance.Explanation{}
		return said, c.reference.ask(patience*c.reference.timeout, "looking for ties in "+c.name, asked, said)
	}
	var reply struct {
		Causes []conformance.Cause `json:"causes"`
		Layers []string            `json:"layers"`
	}
	// Only the class's process can give its lines. It refuses if the class has changed the reference there.
	var notes []string
	if c.pairing.Built != "" {
		if err = c.class.ask(c.class.timeout, "editing "+c.name, asked, &reply); err != nil {
			gist, _, _ := strings.Cut(err.Error(), "\n")
			notes = []string{"The class's own lines were not followed: " + gist + "."}
		}
	}
	if c.pairing.Built == "" || err != nil {
		if err := c.reference.ask(patience*c.reference.timeout, "editing "+c.name, asked, &reply); err != nil {
			return nil, err
		}
	}

	read, err := readAll(out)
	said := &conformance.Explanation{
		Causes: reply.Causes, Layers: reply.Layers, Notes: notes, Got: read["got"], Want: read["want"], Edited: map[string]conformance.Edited{},
	}
	for _, o := range q.Wrong {
		if edited := editedOf(read, o.Case.ID()+"."); len(edited.Truth) > 0 {
			said.Edited[o.Case.ID()] = edited
		}
	}
	return said, err
}

// Scaled implements conformance.Explainer.
func (c *Comparison) Scaled(_ context.Context, asked *suite.Case, weights []string, factor float32) (conformance.Edited, error) {
	dir, remove, err := scratch.New()
	if err != nil {
		return conformance.Edited{}, err
	}
	defer remove()
	out := filepath.Join(dir, "scaled.safetensors")
	scaling := request{"do": "run_scaled", "scaled": weights, "factor": factor, "name": asked.Name, "out": out}
	if err := c.reference.ask(patience*c.reference.timeout, "running "+c.name, scaling, &struct{}{}); err != nil {
		return conformance.Edited{}, err
	}
	read, err := readAll(out)
	return editedOf(read, ""), err
}

// Backward implements conformance.Explainer.
func (c *Comparison) Backward(_ context.Context, asked *suite.Case) (arch.Origin, error) {
	var reply struct {
		Source arch.Origin `json:"source"`
	}
	err := c.class.ask(c.class.timeout, "following the backward pass", request{"do": "find_backward", "name": asked.Name}, &reply)
	return reply.Source, err
}

// Loudness implements conformance.Explainer.
func (c *Comparison) Loudness(_ context.Context, judged []conformance.Outcome) (map[string]float64, error) {
	var cases []request
	for _, o := range judged {
		cases = append(cases, request{"name": o.Case.Name, "dtype": o.Case.Config.DType, "threshold": o.Threshold})
	}
	var reply struct {
		Loudness map[string]float64 `json:"loudness"`
	}
	err := c.reference.ask(patience*c.reference.timeout, "testing the cases", request{"do": "measure_sharpness", "judged": cases}, &reply)
	return reply.Loudness, err
}

// Follow implements conformance.Explainer.
func (c *Comparison) Follow(_ context.Context, shown []conformance.Shown, margins map[string]float64) (map[string][]conformance.Followed, error) {
	dir, remove, err := scratch.New()
	if err != nil {
		return nil, err
	}
	defer remove()
	var files [][2]string
	for i, each := range shown {
		tensors := tensorfile.Tensors{}
		for name, t := range each.Tensors {
			tensors[name] = t.As(tensorfile.Float32)
		}
		files = append(files, [2]string{each.Case.Name, filepath.Join(dir, strconv.Itoa(i)+".safetensors")})
		if err := tensorfile.Save(files[i][1], tensors); err != nil {
			return nil, err
		}
	}
	var reply struct {
		Followed map[string][]conformance.Followed `json:"followed"`
	}
	err = c.reference.ask(patience*c.reference.timeout, "following the steps", request{"do": "follow", "shown": files, "margins": margins}, &reply)
	return reply.Followed, err
}

func editedOf(read map[string]tensor.Tensor[float64], prefix string) conformance.Edited {
	under := func(kind string) map[string]tensor.Tensor[float64] {
		found := map[string]tensor.Tensor[float64]{}
		for key, value := range read {
			if name, isUnder := strings.CutPrefix(key, prefix+kind); isUnder {
				found[name] = value
			}
		}
		return found
	}
	return conformance.Edited{Truth: under("truth."), Rough: under("rough.")}
}

func readAll(path string) (map[string]tensor.Tensor[float64], error) {
	file, err := tensorfile.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	read := map[string]tensor.Tensor[float64]{}
	for name, stored := range file.Tensors {
		if read[name], err = tensorfile.Values[float64](stored); err != nil {
			return nil, err
		}
	}
	return read, nil
}
