//! What goes wrong in a call, and the exception that each becomes.

use ninetooth::{Error, ErrorKind};
use ninetooth_frameworks::WrongType;
use pyo3::PyErr;
use pyo3::exceptions::{
    PyAssertionError, PyMemoryError, PyRuntimeError, PyTypeError, PyValueError,
};

/// An error that needs no interpreter, and does not yet name the function that was called.
#[derive(Debug)]
pub enum Failure {
    /// An argument of a wrong Python type, or element type.
    Type(String),
    /// Anything else.
    Library(Error),
}

impl Failure {
    /// An argument that is of the right type, and cannot be used.
    pub fn value(message: String) -> Failure {
        Failure::Library(Error::new(ErrorKind::Argument, message))
    }

    /// The exception.
    pub fn raised_by(self, function: &str) -> PyErr {
        let error = match self {
            Failure::Type(message) => {
                return PyTypeError::new_err(format!("{function}: {message}"));
            }
            Failure::Library(error) => error,
        };
        // The library's errors start with their kernel's name, which is usually the function's too.
        let message = error.to_string();
        let message = format!(
            "{function}: {}",
            message.strip_prefix(&format!("{function}: ")).unwrap_or(&message)
        );
        match error.kind() {
            ErrorKind::Shape | ErrorKind::Argument => PyValueError::new_err(message),
            ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
            ErrorKind::Assertion => PyAssertionError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure::Library(error)
    }
}

impl From<WrongType> for Failure {
    fn from(wrong: WrongType) -> Failure {
        Failure::Type(format!("`{}` {wrong}", wrong.name))
    }
}
