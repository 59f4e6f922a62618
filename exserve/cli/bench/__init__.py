"""`exserve bench`: throughput and latency by concurrency, of any server of OpenAI's API."""
