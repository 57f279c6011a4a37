//! The step language, the algorithms, their selection and their checker.
