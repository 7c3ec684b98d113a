"""Reading a user's Stan file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pmmstan.base.model import BoundModel
from pmmstan.errors import ModelError, StanError, format_names
from pmmstan.io.migrations.programs import migrate_program, wrap_program
from pmmstan.posterior.edited import EditedProgram


def read_program(model: BoundModel, path: Any, extra_data: Mapping[str, Any] | None) -> EditedProgram | None:
    """Return the edited program at `path`, or None if `path` is None or the program is unedited."""
    code = model.program.source.code
    if path is not None:
        try:
            code = migrate_program(Path(path).expanduser().read_text(encoding="utf-8-sig"), model)
        except (OSError, UnicodeDecodeError) as error:
            raise StanError(f"Cannot read the Stan file {str(path)!r} as UTF-8 text: {error}") from None
    if model.program.source.is_edit(code):
        return wrap_program(
            model, code, str(path), {name: np.asarray(value) for name, value in (extra_data or {}).items()}
        )
    if extra_data:
        raise ModelError(
            f"extra_data gives {format_names(extra_data)}, but the program is not edited. Pass stan_file too."
        )
    return None
