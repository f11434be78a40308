"""Missing-value markers are not inferred as labels."""

import pandas as pd
import pytest

from fastirl import InputError, Tabular


def infer_actions(path, final_action, **options):
    table = pd.DataFrame(
        {"episode": 0, "step": range(3), "state": 0, "action": ["keep", "replace", final_action]}
    )
    write = table.to_excel if path.suffix == ".xlsx" else table.to_csv
    write(path, index=False)
    features = {"cost": "action == 'replace'"}
    return set(Tabular.from_demonstrations(path, features, discount=0.9, **options).actions)


@pytest.mark.parametrize("name", ["panel.csv", "panel.xlsx"])
@pytest.mark.parametrize("marker", ["NA", ".", "nan", "NaN", "<NA>", "NULL", "N/A"])
def test_missing_marker_among_text_labels_is_rejected_unless_declared(tmp_path, name, marker):
    path, actions = tmp_path / name, ["keep", "replace", marker]
    with pytest.raises(InputError, match=f"4, action is {marker}, .* leave the cell empty"):
        infer_actions(path, marker)
    assert infer_actions(path, None) == {"keep", "replace"}
    assert infer_actions(path, marker, actions=actions, unseen="stay") == set(actions)


@pytest.mark.parametrize("word", ["None", "null"])
def test_word_that_resembles_missing_marker_is_a_label(tmp_path, word):
    assert word in infer_actions(tmp_path / "panel.csv", word, unseen="stay")
