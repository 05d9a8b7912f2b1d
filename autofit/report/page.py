from autofit.result import Findings


def report_page(findings: Findings) -> str:
    return ""


def notebook_table(findings: Findings) -> str:
    return ""
