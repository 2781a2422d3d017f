"""Small copies of a row's images, which the run folder keeps beside its answers and the report shows."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

from pydantic import StringConstraints

from fa2_recipes.errors import InputError

Thumbnail = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9+/=]+$")]
"""A JPEG file in base64."""

_SIDE, _MOST = 192, 4


def of(pictures: Sequence[Any]) -> dict[str, list[str]]:
    """The field that a row's record gains for the first of its `pictures`. A row without any gains none."""
    made = []
    for picture in pictures[:_MOST]:
        # A picture for the report is no reason to stop a run, if the file has gone since the model read it.
        with suppress(InputError):
            image = picture.open()
            image.thumbnail((_SIDE, _SIDE))
            # Pillow would copy the original's comment.
            image.info = {}
            image.save(file := io.BytesIO(), "JPEG", quality=70)
            made.append(base64.b64encode(file.getvalue()).decode())
    return {"thumbnails": made} if made else {}
