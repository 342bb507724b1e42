"""The grammar, the expression tree and the algebra of terms."""
