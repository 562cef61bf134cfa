"""HTML pages that hold all they show, so that they open offline and can be sent on."""

import base64
import io
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from PIL import Image

from mssmplus_app import __version__
from mssmplus_app.io.files import write_text


def render(template_name: str, /, **context: Any) -> str:
    """Fill a page of ``reports/templates``. Text is escaped, and a name that was not given is an error."""
    return environment().get_template(template_name).render(**context)


@cache
def environment() -> jinja2.Environment:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("mssmplus_app.reports"),
        bytecode_cache=jinja2.FileSystemBytecodeCache(),  # compiling the templates takes a tenth of one scan's run
        autoescape=jinja2.select_autoescape(disabled_extensions=["txt"], default=True),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["data_uri"] = data_uri
    pages.filters["kind"] = lambda block: type(block).__name__
    pages.filters["anchor"] = lambda title: title.lower().replace(" ", "-")
    pages.globals["version"] = __version__
    return pages


def write_changed(path: Path, text: str) -> None:
    """A run that changes nothing touches nothing."""
    if not (path.is_file() and path.read_bytes() == text.encode()):
        write_text(path, text)


def jpeg(picture: Image.Image, quality: int = 85) -> bytes:
    content = io.BytesIO()
    picture.save(content, "jpeg", quality=quality)
    return content.getvalue()


def data_uri(content: Image.Image | bytes, media_type: str = "image/jpeg") -> Markup:
    """A Pillow image, or the bytes of a file."""
    encoded = base64.b64encode(jpeg(content) if isinstance(content, Image.Image) else content).decode()
    return Markup(f"data:{media_type};base64,{encoded}")
