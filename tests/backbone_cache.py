"""A per-image cache of the default backbone's outputs, shared by all homes and pytest workers.

It sits below the product's own cache, which tests therefore still exercise from empty.
"""

import hashlib
import sqlite3
from contextlib import closing

import numpy as np
from safetensors.numpy import load, save


def cache_backbone_outputs(run_file, database_path):
    """Wrap `runtime.run_file` so that a DINOv2 graph runs once on each distinct image."""

    def run_cached(graph, pixels, outputs=1):
        if not graph.name.startswith("dinov2-small-") or not len(pixels):
            return run_file(graph, pixels, outputs)
        # The size and modification time distinguish conversions, and are equal for hard links.
        status = graph.stat()
        prefix = f"{status.st_size}/{status.st_mtime_ns}/{outputs}/{pixels.shape[1:]}"
        keys = [f"{prefix}/{hashlib.sha256(image.tobytes()).hexdigest()}" for image in pixels]
        with closing(sqlite3.connect(database_path, timeout=120)) as database:
            database.execute("PRAGMA synchronous = OFF")
            database.execute("CREATE TABLE IF NOT EXISTS outputs (key TEXT PRIMARY KEY, value)")
            query = f"SELECT key, value FROM outputs WHERE key IN ({','.join('?' * len(keys))})"
            entries = dict(database.execute(query, keys))
            if missing := [index for index, key in enumerate(keys) if key not in entries]:
                batch_outputs = run_file(graph, pixels[missing], outputs)
                new_entries = {
                    keys[index]: save({str(number): array for number, array in enumerate(arrays)})
                    for index, *arrays in zip(missing, *batch_outputs, strict=True)
                }
                with database:
                    statement = "INSERT OR IGNORE INTO outputs VALUES (?, ?)"
                    database.executemany(statement, new_entries.items())
                entries |= new_entries
        rows = [load(entries[key]) for key in keys]
        return [np.stack([row[name] for row in rows]) for name in sorted(rows[0])]

    return run_cached
