import sizes

from ..base import Base


class Block(Base):
    def __init__(self, d_model):
        super().__init__(d_model, sizes.HEADS, 40)
