import pytest

from pyref.base import vocabulary

NAMES = {
    "d_model": "d_model dim embed_dim n_embd hidden_size hid_dim size n_state emb num_hiddens",
    "nhead": "nhead n_heads num_attention_heads h heads decoder_attention_heads",
    "dim_feedforward": "d_ff ffn_hidden intermediate_size mlp_dim pf_dim d_inner feed_forward_hidden",
    "num_kv_heads": "n_kv_heads num_key_value_heads",
    "head_dim": "d_k dim_head head_size",
    "num_layers": "N depth n_layer num_hidden_layers",
    "context": "block_size max_seq_len n_ctx max_position_embeddings context_length",
    "dropout": "dropout attn_pdrop drop_prob proj_drop hidden_dropout_prob",
    "ratio": "mlp_ratio ff_mult forward_expansion",
    "window": "window_size sliding_window",
    "attention_scale": "scale softmax_scale",
    None: "temperature multiple_of init_values",
}


@pytest.mark.parametrize("meaning", NAMES)
def test_usual_names(meaning):
    names = NAMES[meaning].split()
    assert {name: vocabulary.meaning(name, [name]) for name in names} == dict.fromkeys(names, meaning)


def test_hidden_is_the_width_that_no_sibling_gives():
    assert vocabulary.meaning("hidden_dim", ["dim", "hidden_dim"]) == "dim_feedforward"
    assert vocabulary.meaning("hidden_dim", ["hidden_dim", "mlp_dim"]) == "d_model"
