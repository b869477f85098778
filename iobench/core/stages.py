"""The names of the stages that a `progress` function is told of."""


class ByteStage(str):
    """A stage whose work is counted in bytes, so that it has a rate to show."""


WRITING, VERIFYING, REREADING = map(ByteStage, ("writing", "verifying", "rereading the source"))
