"""What identities of several families are built from. No rewrite is defined here."""
