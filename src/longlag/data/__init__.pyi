from .examples import Example as Example
from .examples import Splits as Splits
from .files import File as File
from .files import list_files as list_files
from .generated import Generated as Generated
from .rolls import read_rolls as read_rolls
from .stored import Sequences as Sequences
from .stored import Stored as Stored
