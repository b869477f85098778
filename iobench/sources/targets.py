"""Noticing masks or labels among the items of one field, where they would be served as inputs."""

import re

from iobench.core.errors import UsageError
from iobench.core.hints import option
from iobench.sources.conventions import item_id
from iobench.sources.keys import Keys, Strings

_ANY_MARK = re.compile(rb"mask|label|seg|annot|target|trimap|gt|(?<![a-z])y(?![a-z])")
# A folder that is called `mask` may be a class.
_IN_FOLDER = re.compile(
    r"(?<![a-z])(?:masks|labels(?:t[rs])?|annotations|targets|trimaps|gtfine|segmentation\w*)"
)
_IN_NAME = re.compile(r"(?<![a-z])(?:masks?|labels?|targets?|segmentations?|gt|y)(?![a-z])")
_INPUT = re.compile(r"(?<![a-z])(?:x|data|images?|imgs?|inputs?|features)(?![a-z])|_0000$")


def _sample_of(key: str, word: re.Pattern[str]) -> str:
    return word.sub("", item_id(key).lower().rpartition("/")[2]).strip("-_. ")


def target_and_input(keys: Keys) -> tuple[str, str] | None:
    """An item counts as a target if it is named as one, and another has the rest of its name."""
    if not isinstance(keys, Strings) or not _ANY_MARK.search(bytes(keys.blob).lower()):
        return None
    targets, inputs = {}, []
    for key in keys:
        folder, _, name = key.lower().rpartition("/")
        if _IN_FOLDER.search(folder) or _IN_NAME.search(name):
            targets[_sample_of(key, _IN_NAME)] = key
        else:
            inputs.append(key)
    for key in inputs if targets else ():
        if target := targets.get(_sample_of(key, _INPUT)):
            return target, key
    return None


def refuse_targets_among_inputs(path: str, keys: Keys) -> None:
    if pair := target_and_input(keys):
        raise UsageError(
            f"{path}: {pair[0]} looks like the target of {pair[1]}, and would be served as an input. Open "
            f"each with {option('pattern')} and give them as fields; "
            "for a sample of each, give {'data': source}"
        )
