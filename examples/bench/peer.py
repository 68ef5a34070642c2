"""Copies tables with a peer. Reads one JSON argument, written by contenders.rs."""

import importlib
import json
import sys

job = json.loads(sys.argv[1])
peer = importlib.import_module(job["peer"])
if job["peer"] == "apitap":
    peer.transfer(job["mysql"], job["clickhouse"], table=job["table"])
else:
    source = peer.MySQL(job["mysql"])
    target = peer.ClickHouse(**job["clickhouse"])
    for table in job["tables"]:
        peer.sync(source, target, mode="full", **table)
