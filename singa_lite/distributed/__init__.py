"""Everything that speaks MPI."""
