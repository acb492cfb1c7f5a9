"""The files that show a record: its page and its tables."""

from steerguard.records import Result
from steerguard.report.html import page
from steerguard.report.spreadsheets import csv_files
from steerguard.storage.run import PAGE, TABLES


def report_files(result: Result) -> dict[str, str]:
    """Texts by their path in a run's folder."""
    tables = {f"{TABLES}/{name}": text for name, text in csv_files(result).items()}
    return {**tables, PAGE: page(result)}
