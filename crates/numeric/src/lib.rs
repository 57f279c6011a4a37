//! Element types, operators, reduction loops and exact test data.
