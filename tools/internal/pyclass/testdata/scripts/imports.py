import no_such_plots  # noqa: F401
from no_such_tables import Table


class Block(Table):
    pass
