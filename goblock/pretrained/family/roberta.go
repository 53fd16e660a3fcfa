package family

var _ = register(Family{
	Name: "RoBERTa", Types: []string{"roberta", "xlm-roberta"}, Design: bert.Design, Names: bert.Names,
	read: func(s settings, d *Description) {
		readBERT(s, d, map[string]int{"roberta": 50265, "xlm-roberta": 30522}[get(s, "", "model_type")])
		d.takePadToken(s, 1)
		// Positions count from the row after the padding token's.
		d.PositionOffset, d.SkipPadding, d.Context = d.PadToken+1, true, d.Context-d.PadToken-1
		if !d.HasPadToken || d.Context < 1 || get(s, 1, "pad_token_id") < 0 {
			s.refuse("pad_token_id", "it must be a token, and leave some of max_position_embeddings after it")
		}
	},
	// With so few tokens, some of a case's are the padding token.
	Tiny: map[string]string{
		"roberta":     tiny("roberta", `"num_attention_heads": 3, "intermediate_size": 10, "vocab_size": 4, "type_vocab_size": 1`),
		"xlm-roberta": tiny("xlm-roberta", `"num_attention_heads": 3, "intermediate_size": 10, "vocab_size": 5, "pad_token_id": 3, "num_hidden_layers": 1`),
	},
})
