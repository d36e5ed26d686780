"""Apache TVM: Relax, schedules of our own, and MetaSchedule."""
