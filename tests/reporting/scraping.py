from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families


def scrape(port):
    """Samples by name, or by name and label."""
    with urlopen(f"http://127.0.0.1:{port}/metrics", timeout=60) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {
        (sample.name, *sample.labels.values()) if sample.labels else sample.name: sample.value
        for family in families
        for sample in family.samples
    }
