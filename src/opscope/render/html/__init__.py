"""The offline page. Python computes what is shown, and the scripts in ``assets`` draw it."""
