"""Read a Parquet file as a table."""

from pathlib import Path
from typing import Any

from samestep.errors import InputError
from samestep.formats import contents
from samestep.formats.rows import Row, Table, as_cell, require_width

SIGNATURE = b"PAR1\x15"

_BYTES_PER_VALUE = 8


def read(data: bytes, path: Path) -> Table:
    """The names of nested columns are joined by dots."""
    import pyarrow as pa  # Only here, because it takes 100 MB.
    from pyarrow import parquet

    try:
        metadata = parquet.read_metadata(pa.BufferReader(data))
        require_width(metadata.num_columns, path)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
        contents.require_size(sum(chunk.total_uncompressed_size for chunk in chunks), path)
        contents.require_size(_BYTES_PER_VALUE * sum(chunk.num_values for chunk in chunks), path)
        # A text that recurs is stored once. It stays so until its copies have been counted.
        leaves = [chunk.path_in_schema for chunk in chunks[: metadata.num_columns]]
        table = parquet.ParquetFile(pa.BufferReader(data), read_dictionary=leaves).read()
        while any(map(pa.types.is_struct, table.schema.types)):
            table = table.flatten()
        arrays = (array for column in table.columns for array in column.chunks)
        contents.require_size(sum(map(_unpacked_bytes, arrays)), path)
        columns = [list(map(as_cell, column.to_pylist())) for column in table.columns]
    except (pa.ArrowException, OSError, UnicodeDecodeError, OverflowError) as error:
        raise InputError(
            f"{path} is not a whole Parquet file: {str(error).splitlines()[0][:200].rstrip('.')}. "
            "Copy or write it again."
        ) from None
    rows = [Row(number, list(cells)) for number, cells in enumerate(zip(*columns, strict=True), 1)]
    return Table.with_names(path, table.column_names, rows, "row")


def _unpacked_bytes(array: Any) -> int:
    import pyarrow as pa
    from pyarrow import compute

    if pa.types.is_dictionary(array.type):
        lengths = compute.binary_length(array.dictionary)
        return compute.sum(lengths.take(array.indices)).as_py() or 0
    if pa.types.is_struct(array.type):
        return sum(map(_unpacked_bytes, array.flatten()))
    return _unpacked_bytes(array.values) if array.type.num_fields else array.nbytes
