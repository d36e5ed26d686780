"""From a job to its bundle: the search, the compiler's word, and the last comparison."""
