"""`from_transitions` on tables as people write and save them, against values worked out by hand."""

import collections
import csv
import datetime
import io
import sqlite3
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdp

HEADER = "state,action,next_state,prob,reward\n"
# At a discount of 0.9, b is worth 10 and a is worth 9.
CHAIN = "a,go,b,1,0\nb,go,end,1,10\n"
ROWS = [("a", "go", "b", 1, 0), ("b", "go", "end", 1, 10)]


@pytest.fixture(scope="module")
def pd():
    return pytest.importorskip("pandas")


@pytest.fixture
def read(pd):
    return lambda text, **options: pd.read_csv(io.StringIO(text), **options)


def convert(rows, terminal=("end",), **options):
    return jaxdp.from_transitions(rows, terminal=terminal, **options)


def values(rows, **options):
    """The optimal value of each label at a discount of 0.9, by value iteration in NumPy."""
    mdp, states, _ = convert(rows, **options)
    next_state, prob, R, mask, ends = map(np.asarray, (mdp.next_state, mdp.prob, mdp.R, mdp.mask, mdp.terminal))
    v = np.zeros(len(states))
    for _ in range(200):
        v = np.where(ends, 0, np.where(mask, R + 0.9 * (prob * v[next_state]).sum(-1), -np.inf).max(1))
    assert len(set(states)) == len(states)
    return dict(zip(states, v.round(4).tolist(), strict=True))


CONTAINERS = {
    "frame": lambda df: df,
    "itertuples": lambda df: df.itertuples(),
    "itertuples without index": lambda df: df.itertuples(index=False),
    "iterrows": lambda df: (row for _, row in df.iterrows()),
    "records": lambda df: df.to_records(),
    "list of records": lambda df: list(df.to_records(index=False)),
    "dicts": lambda df: df.to_dict("records"),
    "nullable": lambda df: df.convert_dtypes(),
    "nullable dicts": lambda df: df.convert_dtypes().to_dict("records"),
    "DictReader": lambda df: csv.DictReader(io.StringIO(df.to_csv(index=False))),
    "reader": lambda df: csv.reader(io.StringIO(df.to_csv(index=False))),
}
SAVED = {
    "clean": HEADER + CHAIN,
    "another order": "reward,next_state,prob,action,state\n0,b,1,go,a\n10,end,1,go,b\n",
    "letters": "r,sp,p,a,s\n0,b,1,go,a\n10,end,1,go,b\n",
    "other names": "To,Probability,Payoff,Action,Source\nb,1,0,go,a\nend,1,10,go,b\n",
    "spaces": "state, action, next_state, prob, reward\na, go, b, 1, 0\nb , go, end , 1, 10\n",
    "saved index": "," + HEADER + "0,a,go,b,1,0\n1,b,go,end,1,10\n",
    "rows of commas": HEADER + ",,,,\na,go,b,1,0\n,,,,\nb,go,end,1,10\n",
    "empty column": "state,action,next_state,prob,reward,\na,go,b,1,0,\nb,go,end,1,10,\n",
    "notes": "note," + HEADER + "x,a,go,b,1,0\nonly a note,,,,,\n,b,go,end,1,10\n",
    "text for numbers": HEADER + "a,go,b,100%,0\nb,go,end,3/3,1e1\n",
    "done": "state,action,next_state,prob,reward,done\na,go,b,1,0,False\nb,go,end,1,10,True\n",
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("saved", SAVED)
def test_saved_tables_give_the_clean_result(read, saved, container):
    assert values(CONTAINERS[container](read(SAVED[saved]))) == {"a": 9, "b": 10, "end": 0}


class TestColumns:
    @pytest.mark.parametrize(
        "header", ["Next State,STATE,Action,Probability (%),Rewards", "s',s,a,P(s'|s),\"R(s,a)\"", "to,from,act,p,r"]
    )
    def test_usual_spellings(self, read, header):
        assert values(read(header + "\nb,a,go,1,0\nend,b,go,1,10\n"))["a"] == 9

    def test_stated_names_and_positions(self, read):
        table = read("nach,von,action,prob,cost\nb,a,go,1,0\nend,b,go,1,10\n")
        assert values(table, columns={"state": "von", "next_state": "Nach", "reward": "cost"})["a"] == 9
        positions = dict(zip(("state", "action", "next_state", "prob", "reward"), range(1, 6), strict=True))
        assert values([(7, *row) for row in ROWS], columns=positions)["a"] == 9

    @pytest.mark.parametrize(
        "names",
        ["abcde", "pqrst", range(5), ["a", "b", "c", "prob", "reward"], ["here", "what", "next stop", "prob", "gain"]],
    )
    @pytest.mark.parametrize("index", [False, True])
    def test_tuples_under_names_that_mean_nothing_are_in_order(self, pd, names, index):
        assert values(pd.DataFrame(ROWS, columns=list(names)).itertuples(index=index))["a"] == 9

    def test_a_frame_without_names_is_in_order(self, read):
        assert values(read(CHAIN, header=None))["a"] == 9

    @pytest.mark.parametrize("index", [0, [0, 1]])
    def test_fields_in_the_index(self, read, index):
        assert values(read(HEADER + CHAIN, index_col=index))["a"] == 9

    def test_rows_of_a_database(self):
        database = sqlite3.connect(":memory:")
        database.row_factory = sqlite3.Row
        query = "select 'b' next_state, 'a' state, 'go' action, 1 prob, 0 reward union select 'end', 'b', 'go', 1, 10"
        assert values(database.execute(query))["a"] == 9
        database.close()

    def test_named_and_plain_tuples_together(self):
        Row = collections.namedtuple("Row", HEADER)
        assert values([Row(*ROWS[0]), ROWS[1]])["a"] == 9
        Swapped = collections.namedtuple("Swapped", "next_state action state prob reward")
        with pytest.raises(ValueError, match="same names"):
            jaxdp.from_transitions([Swapped(*ROWS[0]), ROWS[1]])

    @pytest.mark.parametrize(
        ("columns", "message"),
        [
            ({"from": "state"}, "dict from"),
            ({"state": "von"}, "'von'.*'next_state'"),
            ({"prob": "reward", "reward": "reward"}, "same"),
        ],
    )
    def test_bad_columns(self, read, columns, message):
        with pytest.raises(ValueError, match=message):
            jaxdp.from_transitions(read(HEADER + CHAIN), columns=columns)


class TestPolars:
    @pytest.fixture
    def pl(self):
        return pytest.importorskip("polars")

    @pytest.mark.parametrize("saved", SAVED)
    def test_saved_tables_give_the_clean_result(self, pl, saved):
        assert values(pl.read_csv(SAVED[saved].encode())) == {"a": 9, "b": 10, "end": 0}

    def test_numbered_columns_are_in_order(self, pl):
        assert values(pl.DataFrame(ROWS, orient="row"))["a"] == 9
        assert values(pl.read_csv(CHAIN.encode(), has_header=False))["a"] == 9

    def test_a_first_row_that_was_taken_for_the_header(self, pl):
        with pytest.raises(ValueError, match="look like a transition"):
            convert(pl.read_csv(b"a,go,b,1,1\nb,go,end,1,10\n"))

    def test_a_repeated_name_is_ambiguous_whatever_read_it(self, pl, read):
        text = HEADER.strip() + ",reward\na,go,b,1,0,0\nb,go,end,1,10,20\n"
        for table in (pl.read_csv(text.encode()), read(text), csv.DictReader(io.StringIO(text))):
            with pytest.raises(ValueError, match="could each be the reward"):
                convert(table)
        assert values(pl.read_csv(text.encode()), columns={"reward": "reward_duplicated_0"})["a"] == 18


class TestSeveralModels:
    def table(self, read, weights, **further):
        rows = [f"a,go,{to},{weight},{r}\n" for r in (1, 2) for to, weight in zip(("a", "end"), weights, strict=True)]
        return read(HEADER + "".join(rows) + "b,go,a,1,0\n" * 2).assign(**further)

    @pytest.mark.parametrize("container", ["frame", "records", "dicts", "itertuples", "reader"])
    @pytest.mark.parametrize(("weights", "normalize"), [((0.5, 0.5), False), ((50, 50), False), ((0.33, 0.66), True)])
    def test_the_column_that_tells_them_apart_is_named(self, read, container, weights, normalize):
        table = self.table(read, weights, note=list("uvwxyz"), site="x", scenario=[0, 0, 1, 1, 0, 1])
        with pytest.raises(ValueError, match=r"column 'scenario'.*several models") as error:
            convert(CONTAINERS[container](table), normalize=normalize)
        assert "normalize" not in str(error.value)

    def test_a_fault_in_one_of_them_does_not_hide_it(self, read):
        with pytest.raises(ValueError, match="column 'scenario'"):
            convert(self.table(read, (0.5, 0.3), scenario=[0, 0, 1, 1, 0, 1]))

    def test_the_remedy_works(self, read):
        table = self.table(read, (0.5, 0.5), scenario=[0, 0, 1, 1, 0, 1])
        assert [values(rows)["a"] for _, rows in table.groupby("scenario")] == [round(r / 0.55, 4) for r in (1, 2)]

    def test_observed_steps_are_pooled(self, read):
        table = self.table(read, (1, 1), episode=[0, 1, 2, 3, 0, 1])
        assert values(table, normalize=True)["a"] == round(1.5 / 0.55, 4)


class TestNumbers:
    def thirds(self, weight, **options):
        return values([("a", "go", "end", weight, reward) for reward in (0, 3, 6)], **options)["a"]

    @pytest.mark.parametrize("weight", [0.333333, "0.333333", "1/3", "33.3333%", "33,3333 %", Fraction(1, 3)])
    def test_thirds(self, weight, dtype):
        assert self.thirds(weight) == 3

    @pytest.mark.parametrize("weight", [0.33, 0.3333, 7, 33.3])
    def test_weights_need_normalize(self, weight):
        assert self.thirds(weight, normalize=True) == 3
        with pytest.raises(ValueError, match=r"state 'a', action 'go' sum to .*normalize=True"):
            self.thirds(weight)

    def test_counts(self, read):
        table = read("state,action,next_state,count,reward\na,go,end,1,0\na,go,end,0,50\na,go,end,3,8\n")
        assert values(table, normalize=True)["a"] == 6

    @pytest.mark.parametrize(("weights", "message"), [((0, 0), "'go' sum to 0"), (("50%", 50), "% sign")])
    def test_weights_that_cannot_be_normalised(self, weights, message):
        with pytest.raises(ValueError, match=message):
            convert([("a", "go", "end", weight, 1) for weight in weights], normalize=True)


class TestLabels:
    def test_labels_mask_and_terminal(self):
        rows = [
            ("in", "stay", "in", 0.25, 0),
            ("in", "stay", "in", 0.25, 3),
            ("in", "stay", ("out", 1), 0.5, 0),
            ("door", None, "in", 1, -1),
        ]
        mdp, states, actions = convert(iter(rows), [("out", 1)], start={"in": 0.25, "door": 0.75})
        assert (states, actions) == (["in", ("out", 1), "door"], ["stay", None])
        assert_array_equal(mdp.terminal, [False, True, False])
        assert_array_equal(mdp.start, [0.25, 0, 0.75])
        q = jaxdp.action_values(mdp, np.array([10.0, 0, 0]), 1.0)
        assert_allclose(q, [[5.75, -np.inf], [0, 0], [-np.inf, 9]])

    def test_numbers_are_sorted(self):
        mdp, states, actions = convert([(2, 1, 0, 1, 5), (0, 0, 1, 1, 7)], [1], start=2)
        assert (states, actions) == ([0, 1, 2], [0, 1])
        assert (mdp.R[2, 1], mdp.start[2]) == (5, 1)

    @pytest.mark.parametrize("text", ["1,go,2,1,0\n2,go,end,1,10\n", "01,go,02,1,0\n,,,,\n02,go,end,1,10\n"])
    def test_a_column_of_numbers_beside_one_of_text(self, read, text):
        found = values(read(HEADER + text))
        assert repr(found) == repr({1: 9.0, 2: 10.0, "end": 0.0})

    @pytest.mark.parametrize(
        ("reached", "listed"),
        [
            ("2", 2),
            (2, " 2.0"),
            ("b\N{NO-BREAK SPACE}", "b"),
            (0.2 + 0.1, 0.3),
            ("0.30000000000000004", "0.3"),
            (float(np.float32(0.3)), 0.3),
            (0.1 + 0.2 - 0.3, 0),
            ((0.2 + 0.1, "x "), (0.3, "x")),
            ("0,5", 0.5),
            ("TRUE", True),
        ],
    )
    def test_spellings_of_one_state(self, reached, listed):
        found = values([(7, "go", reached, 1, 0), (listed, "go", "end", 1, 10)])
        assert list(found.values()) == [9, 10, 0]

    @pytest.mark.parametrize(
        ("reached", "listed"),
        [
            ("001", "1"),
            (2e-12, 1e-12),
            (1.0000001, 1.0),
            (1e15 + 1, 1e15),
            (2**60 + 1, 2**60),
            ("1_0", 10),
            ("b'", "b"),
        ],
    )
    def test_labels_that_are_only_close(self, reached, listed):
        found = values([("a", "go", reached, 1, 0), (listed, "go", "a", 1, 10)], terminal=[reached])
        assert found == {"a": 0, reached: 0, listed: 10}

    @pytest.mark.parametrize(
        ("reached", "listed"),
        [
            ("worn-out", "worn_out"),
            ("wron", "worn"),
            ("B", "b"),
            ("1.10", "1.1"),
            ('"b"', "b"),
            ("(0,1)", (0, 1)),
            ("b.", "b"),
            ("2030-01-02", datetime.datetime(2030, 1, 2)),
        ],
    )
    def test_a_state_with_no_rows_must_be_listed_as_terminal(self, reached, listed):
        rows = [("a", "go", reached, 1, 0), (listed, "go", "a", 1, 10)]
        with pytest.raises(ValueError, match=r"has no rows.*terminal=") as error:
            jaxdp.from_transitions(rows)
        assert repr([reached]) in str(error.value)
        assert values(rows, terminal=[reached]) == {"a": 0, reached: 0, listed: 10}

    @pytest.mark.parametrize(("one", "other"), [("a", "A"), (1, "1"), ("X ", " X"), ("", " ")])
    def test_states_with_the_same_action_stay_apart(self, one, other):
        assert values([(one, "go", other, 1, 0), (other, "go", "end", 1, 10)]) == {one: 9, other: 10, "end": 0}

    def test_a_state_with_a_stray_space_keeps_its_actions(self):
        assert values([*ROWS, ("b ", "jump", "end", 1, 20)]) == {"a": 18, "b": 20, "end": 0}

    def test_every_state_that_is_missing_from_terminal_is_named(self):
        rows = [("a", "go", label, 0.25, 0) for label in ("end", "End", "won", "a")]
        with pytest.raises(ValueError, match=r"2 in all: \['End', 'won'\]"):
            convert(rows)

    def test_spellings_of_an_action(self):
        def halves(one, other):
            return [("a", one, "end", 1, 2), ("a", other, "end", 1, 4)]

        assert convert(halves("b", "B"))[2] == ["b", "B"]
        counts = [("a", "go", "end", 3, 2), ("a", " go", "end", 3, 4)]
        assert values(counts, normalize=True)["a"] == 3
        with pytest.raises(ValueError, match=r"action 'go' sum to 0\.5.*typo"):
            convert([("a", "go", "end", 0.5, 2), ("a", "Go", "end", 0.5, 4)])

    def test_labels_that_pandas_takes_for_missing(self, read):
        text = HEADER + "NA,None,null,1,0\nnull,None,end,1,10\n"
        with pytest.raises(ValueError, match="keep_default_na=False"):
            jaxdp.from_transitions(read(text))
        assert values(read(text, keep_default_na=False)) == {"NA": 9, "null": 10, "end": 0}

    @pytest.mark.parametrize("container", CONTAINERS)
    @pytest.mark.parametrize("options", [{}, {"keep_default_na": False}])
    def test_an_empty_next_state_is_not_a_terminal_one(self, read, container, options):
        with pytest.raises(ValueError, match=r"'b'.*missing next_state"):
            jaxdp.from_transitions(CONTAINERS[container](read(HEADER + "a,go,b,1,0\nb,go,,1,10\n", **options)))


class TestTerminalAndStart:
    def test_a_named_state_ends_whatever_follows_it(self):
        rows = [*ROWS, ("end", "go", "a", 1, 5)]
        assert values(rows, terminal=["end"]) == {"a": 9, "b": 10, "end": 0}
        assert values([*ROWS, ("end", "go", "end", 1, 0)], terminal={"end "})["a"] == 9

    def test_start_in_another_spelling(self):
        rows = [(1, "go", "2", 1, 0), (2, "go", "end", 1, 10)]
        assert_array_equal(convert(rows, start="1")[0].start, [1, 0, 0])
        assert_array_equal(convert(rows, start={1: 0.5, 2: 0.25, "2": "1/4"})[0].start, [0.5, 0.5, 0])

    @pytest.mark.parametrize(
        ("options", "error", "message"),
        [
            ({"terminal": ["b", "end"]}, ValueError, "10 for state 'b', action 'go' would never be paid"),
            ({"terminal": []}, ValueError, "'end' is reached, but has no rows"),
            ({"terminal": ["End"]}, ValueError, "'End'.*'end'"),
            ({"terminal": "end"}, TypeError, "list of labels"),
            ({"terminal": np.array([False, False, True])}, TypeError, "not True or False"),
            ({"start": "A"}, ValueError, "'A'.*'a'"),
            ({"start": "attic"}, ValueError, "'attic'"),
            ({"start": {"a": 2, "b": 1}}, ValueError, "sum to 3"),
            ({"start": ["a"]}, TypeError, "label or a dict"),
        ],
    )
    def test_errors(self, options, error, message):
        with pytest.raises(error, match=message):
            convert(ROWS, **options)


# A file, what the message says, and the arguments of `read_csv` that it recommends.
REMEDIES = {
    "semicolons": ((HEADER + CHAIN).replace(",", ";"), "sep=';'", {"sep": ";"}),
    "both": (HEADER.replace(",", ";") + "a;go;b;1,0;0\nb;go;end;1,0;10\n", "decimal=','", {"sep": ";", "decimal": ","}),
    "decimal commas": (HEADER + 'a,go,b,"1,0",0\nb,go,end,1,10\n', "'1,0'.*decimal=','", {"decimal": ","}),
    "title": ("My model\n" + HEADER + CHAIN, "header", {"header": 1}),
    "title in a sheet": ("My model,,,,\n,,,,\n" + HEADER + CHAIN, "looks like the header", {"header": 2}),
    "no header": (CHAIN, "header=None", {"header": None}),
    "lines end in a comma": (HEADER + CHAIN.replace("\n", ",\n"), "index_col=False", {"index_col": False}),
}


@pytest.mark.parametrize("container", ["frame", "itertuples", "dicts"])
@pytest.mark.parametrize("name", REMEDIES)
def test_the_remedy_in_the_message_works(read, name, container):
    text, message, options = REMEDIES[name]
    with pytest.raises(ValueError, match=message if container == "frame" else "read_csv|read it with"):
        jaxdp.from_transitions(CONTAINERS[container](read(text)))
    assert values(CONTAINERS[container](read(text, **options))) == {"a": 9, "b": 10, "end": 0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER, "empty"),
        (HEADER + CHAIN + HEADER + CHAIN, "Row 2.*repeats the header"),
        (HEADER + CHAIN + CHAIN, "state 'a', action 'go' sum to 2.*repeated row"),
        (HEADER + CHAIN + "Total,,,2,10\n", "'Total'.*missing action"),
        (HEADER + CHAIN + "end,,,,\n", "'end'.*terminal state needs none"),
        (HEADER + "a,go,b,1,\nb,go,end,1,10\n", "'a', 'go'.*Write 0"),
        (HEADER + "a,go,b,1,$5\n", r"'\$5' as its reward"),
        (HEADER + 'a,go,b,1,"1,250"\n', "thousands=','"),
        ("state,action,next_state,prob,cost\n" + CHAIN, "'cost' holds costs"),
        ("state,action,state,prob,reward\n" + CHAIN, "could each be the state"),
        ("von,aktion,nach,prob,reward\n" + CHAIN, "'von'.*columns={'state'"),
        ("state,action,next_state,reward\na,go,b,1\n", "add a column prob"),
        (HEADER.strip() + ",done\na,go,b,1,0,1\nb,go,end,1,10,1\n", "'b'.*has rows of its own"),
    ],
)
def test_faulty_files(read, text, message):
    with pytest.raises(ValueError, match=message):
        convert(read(text))


def test_names_that_itertuples_lost_are_not_guessed(read):
    table = read("next state,action,state,prob,reward\nb,go,a,1,0\n")
    with pytest.raises(ValueError, match="pass the DataFrame itself"):
        jaxdp.from_transitions(table.itertuples(index=False))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "empty"),
        ([("a", "go", "a", 0.7, 0)], "state 'a', action 'go' sum to 0.7"),
        ([("a", "go", "a", 1, -np.inf)], "State 'a' has no available action"),
        ([("a", "go", "b", -1, 0)], "'go'.*probability -1"),
        ([("a", "go", "b", 1, np.nan)], "'go'.*reward nan"),
        ([("a", "go", "b", 1, -1e39)], "'go'.*finite in float32"),
        ([("a", "go", "b", 1, 1j)], "not a number"),
        ([("a", "go", "b", "1/0", 1)], "not a number"),
        ([("a", "go", np.nan, 1, 0)], "missing next_state"),
        ([(("a", np.nan), "go", "b", 1, 0)], "missing state"),
        ([(["a"], "go", "b", 1, 0)], "not hashable"),
        (np.ma.masked_equal([[0, 0, 1, 1, 5], [1, 0, 2, 1, 9]], 9), "reward nan"),
        (np.ma.masked_equal([[0, 0, 9, 1, 5]], 9), "masked.*next_state"),
        ([{"state": "a", "action": "go"}], "known as next_state"),
        ([*ROWS, {"state": "a"}], "is a dict"),
        ([*ROWS, ("a", "go")], "Row 2.*2 fields"),
        ([(0, *ROWS[0])], "6 fields.*index=False"),
        (csv.DictReader([HEADER, "a,go,b,1,2,5"]), r"goes on with \['5'\]"),
    ],
)
def test_faulty_rows(rows, message):
    with pytest.raises(ValueError, match=message):
        jaxdp.from_transitions(rows)


def test_a_path_is_not_a_table():
    with pytest.raises(TypeError, match="read_csv"):
        jaxdp.from_transitions("model.csv")
