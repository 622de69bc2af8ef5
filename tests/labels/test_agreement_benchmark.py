import json
import re
from argparse import Namespace

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import label_agreement


def test_the_detector_part_reads_the_file_that_halu_table_writes(tmp_path, capsys):
    ids = [f"p{at}" for at in range(12)]
    (tmp_path / "coco").mkdir()
    (tmp_path / "coco/images.jsonl").write_text("\n".join(json.dumps({"id": id, "objects": ["dog"]}) for id in ids))
    (tmp_path / "scores.json").write_text(json.dumps({id: {"dog": 0.99, "cat": 0.0} for id in ids}))
    # A bad example has no output, and an empty caption has no mentions.
    outputs = [None, "...", *["A dog and a cat."] * 10]
    pq.write_table(pa.table({"id": ids, "output": outputs}), tmp_path / "captions.parquet")
    files = {"captions": tmp_path / "captions.parquet", "scores": tmp_path / "scores.json"}
    label_agreement.detector(Namespace(data=tmp_path, choose=False, **files))
    reported = sum(map(label_agreement.is_reported, ids[2:]))
    assert re.search(rf"mention precision +\| +100.00 .* {reported} of {reported}\b", capsys.readouterr().out)
