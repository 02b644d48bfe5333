"""A run that goes on from another holds out the same records, also where it reads other fields of them."""

from training.settings.data import Data

_FIELDS_READ = {"text", "prompt", "completion", "chosen", "rejected", "messages", "tools"}


def with_holdout_of(data: Data, earlier: Data) -> Data:
    """A holdout goes by a document's text, so it would otherwise take records that the earlier run has learned."""
    trained = [earlier.sources[name] for name in earlier.training_sources() if data.holdout and earlier.holdout]
    sources = dict(data.sources)
    for name in data.training_sources():
        own = sources[name]
        sharing = (each for each in trained if each.dataset == own.dataset and {*each.paths()} & {*own.paths()})
        if same := next(sharing, None):
            reading = same.held_out_as or same.model_dump(include=_FIELDS_READ)
            is_alike = reading == own.model_dump(include=_FIELDS_READ)
            sources[name] = own.model_copy(update={"held_out_as": None if is_alike else reading})
    return data.model_copy(update={"sources": sources})
