from torch.nn import TransformerEncoderLayer as Base  # noqa: F401
