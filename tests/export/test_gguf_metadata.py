import json

import gguf
import pytest

STATED = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.125}
KEPT = {"temp": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.125}


@pytest.mark.parametrize(
    ("stated", "kept"),
    [
        (STATED | {"repetition_penalty": 1.25}, KEPT | {"penalty_repeat": 1.25}),
        ({"do_sample": False, "temperature": 0.5}, {"temp": 0}),
        ({"do_sample": True, "top_k": None}, {"temp": 1}),
        ({"eos_token_id": 2}, {}),
        ({"temperature": "hot"}, None),
    ],
)
def test_the_file_has_the_sampling_defaults(tiny, copy, export, stated, kept):
    (folder := copy(tiny())).joinpath("generation_config.json").write_text(json.dumps(stated))
    result = export(folder, "gguf")
    fields = gguf.GGUFReader(result.out).fields.values()
    found = {x.name: x.contents() for x in fields if x.name.startswith("general.sampling")}
    assert found == {f"general.sampling.{key}": value for key, value in (kept or {}).items()}
    assert any("sampling defaults" in note for note in result.approximations) == (kept is None)
