"""What later features stand on: the layer table, cache groups by role, extra page keys, inputs and JSON flags."""

from array import array
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import pytest
import torch

from spillgate.engine import StartupError
from spillgate.engine.batch import ScheduledSeq
from spillgate.engine.json_flags import Range, read_json_flag
from spillgate.engine.kv.page_table import SeqPages
from spillgate.engine.models.cache_layout import group_of, page_layouts
from spillgate.engine.models.parts import Role
from spillgate.engine.models.spec import load_spec
from spillgate.engine.runner import inputs
from spillgate.kernels.formats import PLAIN
from tiny import save_tiny_model


@pytest.mark.parametrize(
    ("family", "mixers", "groups"),
    [
        ("gemma3", ["attention"] * 3, [(Role.ATTENTION, 0, 1), (Role.ATTENTION, 21, 2)]),
        ("qwen3_next", ["recurrent", "attention", "recurrent"], [(Role.ATTENTION, 0, 1), (Role.STATE, 0, 2)]),
        ("deepseek_v32", ["mla"] * 2, [(Role.ATTENTION, 0, 2), (Role.INDEX, 0, 2)]),
    ],
)
def test_layers_declare_the_cache_groups(tmp_path, family, mixers, groups):
    save_tiny_model(tmp_path, family)
    spec = load_spec(tmp_path)
    layouts = page_layouts(spec, 16, torch.float32, PLAIN)
    assert [layer.mixer for layer in spec.layer_table] == mixers
    assert [(each.role, each.window, each.layers) for each in layouts] == groups
    assert group_of(layouts, Role.ATTENTION) == 0


def test_an_extra_key_sets_its_page_and_all_later_ones_apart():
    plain = SeqPages(array("i", range(12)), b"", 0)
    with_image = SeqPages(plain.tokens, b"", 0, extra_keys=lambda page: b"image" * (page == 1))
    assert [ours == theirs for ours, theirs in zip(plain.keys(4), with_image.fork().keys(4), strict=True)] == [1, 0, 0]


def test_a_feature_declares_and_fills_its_own_column(monkeypatch):
    column = inputs.Column("doubled", "sequences", lambda rows: [2 * seq.slot for seq in rows.scheduled])
    monkeypatch.setattr(inputs, "COLUMNS", [*inputs.COLUMNS, column])
    layout = inputs.InputLayout(inputs.Capacity(tokens=8, sequences=3, samples=3, context=16, page_size=4, groups=1))
    buffer = np.zeros(layout.words, np.int32)
    layout.encode([ScheduledSeq(slot, 0, 2, [array("i", [0])], samples=1) for slot in (2, 1)], buffer)
    assert buffer[layout.fields["doubled"]].tolist() == [4, 2, 0]


@dataclass
class Flag:
    count: Annotated[int, Range(1, 9)] | None = None
    share: float = 0.5
    on: bool = False
    kind: Literal["a", "b"] = "a"
    name: str = ""


def test_a_json_flag_takes_quoted_numbers_and_nulls():
    given = {"count": "3", "share": 1, "on": "true", "kind": None, "name": "7"}
    assert read_json_flag("--flag", Flag, given) == Flag(3, 1, True, "a", "7")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"count": 10}, "count must be a whole number from 1 to 9, not 10"),
        ({"count": True}, "count must be a whole number"),
        ({"kind": "c"}, "kind must be one of a, b"),
        ({"cuont": 1}, "cuont is unknown; did you mean count"),
    ],
)
def test_a_json_flag_names_its_fault(given, cause):
    with pytest.raises(StartupError, match=f"--flag: {cause}"):
        read_json_flag("--flag", Flag, given)
