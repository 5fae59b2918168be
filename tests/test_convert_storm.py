"""Models from Storm, whose own answers are the reference."""

import numpy as np
import pytest

import jaxdp
from tests.test_examples import ROOT, example

stormpy = pytest.importorskip("stormpy")

COIN = """
{kind}
module coin
  heads : [0..2] init 0;
  [flip] heads < 2 -> 0.25 : (heads' = heads + 1) + 0.75 : (heads' = 0);
  [] heads = 2 -> true;
endmodule
label "two" = heads = 2;
rewards "flips"
  heads = 1 : 10;
  [flip] true : 1;
endrewards
"""
DECAY = "ctmc module atom whole : bool init true; <> whole -> 2 : (whole' = false); endmodule"


def built(tmp_path, kind, build=stormpy.build_model):
    (path := tmp_path / "coin.prism").write_text(DECAY if kind == "ctmc" else COIN.format(kind=kind))
    return build(stormpy.parse_prism_program(str(path)))


def test_a_chain_with_rewards_by_state_and_by_action(tmp_path):
    mdp, labels = jaxdp.from_storm(built(tmp_path, "dtmc"), rewards="flips")
    np.testing.assert_array_equal(jaxdp.to_dense(mdp).P[:, 0], [[0.75, 0.25, 0], [0.75, 0, 0.25], [0, 0, 1]])
    np.testing.assert_array_equal(mdp.R[:, 0], [1, 11, 0])
    np.testing.assert_array_equal([mdp.start, labels["init"], labels["two"]], [[1, 0, 0], [1, 0, 0], [0, 0, 1]])
    assert not jaxdp.from_storm(built(tmp_path, "mdp"))[0].R.any()


def test_what_cannot_be_converted_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"no reward model 'time', only \['flips'\]"):
        jaxdp.from_storm(built(tmp_path, "mdp"), rewards="time")
    with pytest.raises(ValueError, match="type is CTMC"):
        jaxdp.from_storm(built(tmp_path, "ctmc"))
    with pytest.raises(ValueError, match="takes a sparse model"):
        jaxdp.from_storm(built(tmp_path, "dtmc", stormpy.build_symbolic_model))
    with pytest.raises(TypeError, match="build_model"):
        jaxdp.from_storm(built(tmp_path, "mdp", lambda program: program))


def test_the_example_agrees_with_storm():
    program = stormpy.parse_prism_program(str(ROOT / "examples" / "courier.prism"))
    model, results = stormpy.build_model(program), example("model_checking").main()
    for name, formula in (("chance", 'Pmax=? [F "delivered"]'), ("minutes", 'Rmin=? [F "halted"]')):
        expected = stormpy.model_checking(model, stormpy.parse_properties(formula, program)[0])
        at = getattr(expected, "get_value", None) or expected.at  # Its name before stormpy 2.
        assert results[name] == pytest.approx(at(model.initial_states[0]), rel=1e-5)
    assert np.isfinite(results["slope"]).all()
