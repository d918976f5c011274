"""Several machines, or several processes on one."""
