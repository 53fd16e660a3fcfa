package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/tools/internal/count"
)

func newCountCommand(out *output) *cobra.Command {
	var set, prefix string
	cmd := &cobra.Command{
		Use:   "count [CHECKPOINT]",
		Short: "Count the parameters, MACs and memory of a configuration or a checkpoint",
		Long: `Without a CHECKPOINT, --set describes the model, starting from nn.TransformerEncoderLayer(512, 8).
A CHECKPOINT is a Hugging Face folder, or any file that inspect recognises.
MACs and memory are for batch 1 and the model's context, or else 512 tokens, unless --set gives batch and seq.`,
		Example: `  torchparity count --set layer=decoder,d_model=512,dim_feedforward=2048,seq=128
  torchparity count --set layer=gpt,d_model=768,nhead=12,dim_feedforward=3072,num_layers=12,vocab_size=50257,context=1024,tie_weights=true
  torchparity count model.safetensors --set nhead=8`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			settings, err := suite.ParseSettings(set)
			if err != nil {
				return err
			}
			var counts *count.Counts
			switch {
			case len(args) == 1:
				counts, err = count.OfCheckpoint(args[0], prefix, settings)
			case prefix != "":
				err = errors.New("--prefix needs a checkpoint")
			default:
				counts, err = count.OfSettings(settings)
			}
			if err != nil {
				return err
			}
			return out.show(counts, counts.Print)
		},
	}
	settingsFlag(cmd, &set, "`key=value,...` of config.json, and batch and seq")
	cmd.Flags().StringVar(&prefix, "prefix", "", "count only the checkpoint's tensors under this `path`")
	return cmd
}
