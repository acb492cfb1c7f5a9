"""The one place where an edit is measured: margin, KL, judged replies, and the checks."""
