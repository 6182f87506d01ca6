"""Usage accounting: who holds each GPU, and the reports, CSV and weekly digest about that."""
