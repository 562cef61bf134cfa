"""GIFTI arrays at the speed of the disk.

nibabel passes every encoded byte through an XML parser and believes the sizes that a file states. Here the encoded
data are cut out first, and only the few tags around them are parsed. That is 20 times as fast (2.4 ms against 48 ms
for eight maps on fsaverage), and reading these files is most of what the group level does first.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import numpy as np
import pybase64

TYPES = {f"NIFTI_TYPE_{name.upper()}": name for name in ("uint8", "int16", "int32", "int64", "float32", "float64")}
ARRAY = (
    '<DataArray Intent="{intent}" DataType="NIFTI_TYPE_{type}" ArrayIndexingOrder="RowMajorOrder" Dimensionality="1" '
    'Dim0="{size}" Encoding="Base64Binary" Endian="LittleEndian" ExternalFileName="" ExternalFileOffset="0">'
    "<MetaData><MD><Name>Name</Name><Value>{name}</Value></MD></MetaData><Data>"
)
# Workbench looks for the structure in the file's metadata, not in an array's.
OPENING = (
    '<?xml version="1.0" encoding="UTF-8"?>\n<GIFTI Version="1.0" NumberOfDataArrays="{count}"><MetaData><MD>'
    "<Name>AnatomicalStructurePrimary</Name><Value>{structure}</Value></MD></MetaData><LabelTable>{labels}</LabelTable>"
)
LABEL = '<Label Key="{}" Red="{:.3f}" Green="{:.3f}" Blue="{:.3f}" Alpha="{}">{}</Label>'
MAX_TAG_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Gifti:
    arrays: list[np.ndarray]
    names: list[str | None]
    labels: dict[int, str]


def decode(content: bytes, max_bytes: int) -> Gifti:
    """Raise ``ValueError`` or a parser's error if the file is not whole, or its arrays exceed ``max_bytes``."""
    tags, payloads = _cut_out_data(content)
    root = ElementTree.fromstring(tags)
    elements = root.findall("DataArray")
    if not elements or len(elements) != len(payloads):
        raise ValueError("it holds no data, or keeps them in another file")
    arrays = []
    for element, payload in zip(elements, payloads, strict=True):
        arrays.append(_decode_array(element.attrib, payload, max_bytes))
        max_bytes -= arrays[-1].nbytes
    metadata = [{(md.findtext("Name") or "").strip(): md.findtext("Value") for md in e.iter("MD")} for e in elements]
    labels = {
        int(label.get("Key") or label.attrib["Index"]): (label.text or "").strip() for label in root.iter("Label")
    }
    return Gifti(arrays, [(each.get("Name") or "").strip() or None for each in metadata], labels)


def _cut_out_data(content: bytes) -> tuple[bytes, list[memoryview]]:
    tags, payloads, position, room = [], [], 0, MAX_TAG_BYTES
    while (opening := content.find(b"<Data>", position, position + room)) >= 0:
        start = opening + len(b"<Data>")
        tags.append(content[position:start])
        room -= start - position
        position = content.find(b"<", start)
        if position < 0:
            raise ValueError("it ends within its data")
        payloads.append(memoryview(content)[start:position])
    if len(content) - position > room or b"<!ENTITY" in (joined := b"".join([*tags, content[position:]])):
        raise ValueError("it is no GIFTI file")
    return joined, payloads


def _decode_array(stated: Mapping[str, str], payload: memoryview, max_bytes: int) -> np.ndarray:
    native = np.dtype(TYPES[stated["DataType"]])
    shape = [int(stated[f"Dim{axis}"]) for axis in range(int(stated["Dimensionality"]))]
    if not 0 < (size := math.prod(shape) * native.itemsize) <= max_bytes:
        raise ValueError(f"it claims {math.prod(shape):,} values in an array; the limit is {max_bytes:,} bytes more")
    if stated["Encoding"] == "ASCII":
        values = np.fromstring(bytes(payload), native, sep=" ")
    else:
        try:
            data = pybase64.b64decode_as_bytearray(payload, validate=True)
        except ValueError:  # line breaks, which only the slower decoder passes over
            data = pybase64.b64decode_as_bytearray(payload)
        if stated["Encoding"] == "GZipBase64Binary":
            data = bytearray(inflate(data, size))
        values = np.frombuffer(data, native.newbyteorder(">" if stated.get("Endian") == "BigEndian" else "<"))
    by_column = stated.get("ArrayIndexingOrder") == "ColumnMajorOrder"
    return values.astype(native, copy=False).reshape(shape, order="F" if by_column else "C")


def inflate(compressed: bytes | bytearray, max_bytes: int) -> bytes:
    """Unpack a zlib or gzip stream, and stop as soon as it proves larger than it should be."""
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
    data = stream.decompress(compressed, max_bytes + 1)
    if len(data) > max_bytes or not stream.eof:
        raise ValueError("it unpacks to more than its header says" if len(data) > max_bytes else "it is cut short")
    return data


def encode(structure: str, arrays: Mapping[str, np.ndarray], labels: Sequence[tuple] = ()) -> list[bytes]:
    """The pieces of a file of shapes or, given each label's name and RGBA colour in the order of the keys, labels."""
    # Not compressed: gzip saves a tenth of the size of such numbers and would take most of a scan's time.
    intent, kind, code = ("LABEL", "INT32", "<i4") if labels else ("SHAPE", "FLOAT32", "<f4")
    table = "".join(LABEL.format(key, *rgba, escape(name)) for key, (name, rgba) in enumerate(labels))
    pieces = [OPENING.format(count=len(arrays), structure=structure, labels=table).encode()]
    for name, values in arrays.items():
        tag = ARRAY.format(intent=f"NIFTI_INTENT_{intent}", type=kind, size=values.size, name=escape(name))
        pieces += [tag.encode(), pybase64.b64encode(np.ascontiguousarray(values, code).data), b"</Data></DataArray>"]
    return [*pieces, b"</GIFTI>\n"]
