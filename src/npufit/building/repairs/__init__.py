"""One file for each way to improve a trial. docs/development.md says how to add one."""
