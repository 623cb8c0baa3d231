"""What a model's config and a request say about images, for `task=auto` and for refusing early."""

from pathlib import PurePath

import pyarrow as pa

from pipeline.data.arrays import is_list
from pipeline.data.dataset import IMAGE_COLUMNS, TEXT_COLUMNS, Dataset
from pipeline.data.formats import IMAGE_SUFFIXES
from pipeline.errors import RequestError
from pipeline.tasks.base import RunFacts
from pipeline.tasks.given_tensors import why_tensors

#: The classes whose projected features are their vectors, for each side of a model that embeds images and texts.
IMAGE_TOWERS = ("CLIPModel", "CLIPVisionModelWithProjection", "SiglipModel")
TEXT_TOWERS = ("CLIPModel", "CLIPTextModelWithProjection")
#: Settings that a model of images has.
OF_IMAGES = {"image_size", "num_channels", "patch_size"}
SAMPLED_CELLS = 16


def bare_graph_warning(why: str) -> str:
    return f"The model is run on tensors, and reads no images or texts: {why}. To confirm that, set task=tensors."


def why_bare_graph(run: RunFacts) -> str | None:
    """Why `task=auto` leaves a model of images to task=tensors, as the first release did."""
    if (data := run.data) is None:
        return why_tensors(run, ()) if run.rows_come_later else "there is no data"
    choices = data.chosen_columns or data.unnamed_choices
    if len(choices) == 1 and is_list(data.schema.field(choices[0]).type):
        return f"the column '{choices[0]}' holds tensors"
    # Images decide the matter for any job, since task=tensors cannot read them.
    return None if data.is_images else why_tensors(run, ("pixel_values", "input_ids"))


def holds_images(data: Dataset) -> bool:
    """For a model that embeds both: whether the data is images, as opposed to texts."""
    if data.is_images:
        return True
    usual = [found for name in (*IMAGE_COLUMNS, *TEXT_COLUMNS) if (found := data.find_column(name))]
    columns = data.chosen_columns or usual or data.unnamed_choices
    images = [column for column in columns if _is_images(data, column)]
    texts = [column for column in columns if column not in images and column not in IMAGE_COLUMNS]
    if images and texts:
        raise RequestError(
            f"The model embeds both images and texts, and {data.path} has '{images[0]}' and '{texts[0]}'. "
            "Set data.column to one of them."
        )
    return not texts


def _is_images(data: Dataset, column: str) -> bool:
    kind = data.schema.field(column).type
    if column == data.find_column("image") or pa.types.is_struct(kind) or "binary" in str(kind):
        return True
    first = next(data.windows()).values(column) if data.rows else []
    cells = [cell for cell in first[:SAMPLED_CELLS] if isinstance(cell, str) and cell]
    return 2 * sum(PurePath(cell.strip()).suffix.lower() in IMAGE_SUFFIXES for cell in cells) > len(cells)
