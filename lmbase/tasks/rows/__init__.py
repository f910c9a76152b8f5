"""From a task's files to its cases: the tables, the role of each column, and each row."""
