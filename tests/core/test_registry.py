import re

import pytest

import longlag
from longlag import LonglagError

CELL = """
    from longlag import Cell, register_cell

    @register_cell("{name}")
    class Mine(Cell):
        def __init__(self, input_size, hidden_size, rate: float = 0.1, steps=2):
            super().__init__(input_size, hidden_size)
            self.rate, self.steps = rate, steps

        def step(self, x, state):
            return state
"""


def test_a_file_in_plugins_is_a_cell_with_checked_options(add_plugin):
    add_plugin("mine", CELL.format(name="mine"))
    assert longlag.make_cell("mine", 2, 3, rate=1).rate == 1.0
    for options, message in [
        ({"rat": 1}, "Did you mean 'rate'. Choices: rate, steps"),
        ({"rate": "fast"}, "'rate' of cell 'mine' should be a valid number"),
        ({"rate": True}, "valid number"),
        ({"steps": "many"}, "'steps'"),
    ]:
        with pytest.raises(LonglagError, match=message):
            longlag.make_cell("mine", 2, 3, **options)


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(
        LonglagError, match=r"Unknown cell 'LSTM'. Did you mean 'lstm'\? Choices: .*gru, gru_torch"
    ):
        longlag.make_cell("LSTM", 2, 3)


def test_two_plugins_of_one_name_name_both_files(add_plugin):
    paths = add_plugin("one", CELL.format(name="twin")), add_plugin("two", CELL.format(name="twin"))
    with pytest.raises(LonglagError, match=".*".join(re.escape(str(path)) for path in paths)):
        longlag.make_cell("twin", 2, 3)


def test_a_users_plugin_takes_the_place_of_a_stock_one_and_says_so(add_plugin, caplog):
    path = add_plugin("mlstm", CELL.format(name="mlstm"))
    assert longlag.make_cell("mlstm", 2, 3).rate == 0.1
    assert f"{path} hides the stock one" in caplog.text


def test_a_plugin_that_fails_to_import_names_file_and_line(add_plugin):
    add_plugin("broken", "x = 1\nimport no_such_package\n")
    with pytest.raises(LonglagError, match=r"broken.py failed to import at line 2: ModuleNotFoundError"):
        longlag.make_cell("lstm", 2, 3)


def test_a_bad_name_comes_with_its_file_and_line(add_plugin):
    add_plugin("spaced", CELL.format(name="my cell"))
    with pytest.raises(LonglagError, match=r"spaced.py failed to import at line \d: Write @register_cell"):
        longlag.make_cell("lstm", 2, 3)


def test_a_cell_without_a_step_is_refused(add_plugin):
    add_plugin("lazy", CELL.format(name="lazy").replace("def step", "def stpe"))
    with pytest.raises(LonglagError, match="must define step"):
        longlag.make_cell("lazy", 2, 3)
