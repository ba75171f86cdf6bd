//! How an application describes a view.

use std::fmt;
use std::sync::Arc;

use bucketry_core::config::ViewRecipe;
use bucketry_core::space::{Field, FieldType};
use bucketry_core::value::decode_exact;
use bucketry_core::{Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::callback::{catch_panic, encode_exact};

/// The declaration of a view: the rows of a base space under another key, which need not be
/// unique. A row that lacks a key field, or has null there, is left out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct View {
    pub(crate) name: String,
    pub(crate) recipe: ViewRecipe,
}

impl View {
    /// A view of the space `base`. Views have their own names, apart from spaces'.
    pub fn new(name: impl Into<String>, base: impl Into<String>) -> Self {
        let recipe =
            ViewRecipe { base: base.into(), key: Vec::new(), fields: None, function: None };
        Self { name: name.into(), recipe }
    }

    /// Adds a field to the view's key, which is also its shard key.
    pub fn key(mut self, field: impl Into<String>, kind: FieldType) -> Self {
        self.recipe.key.push(Field::new(field, kind));
        self
    }

    /// Keeps only these fields of each row; by default, all of them.
    pub fn fields(mut self, fields: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.recipe.fields = Some(fields.into_iter().map(Into::into).collect());
        self
    }

    /// Passes each base row through a [`ViewFunction`] first. The key and the fields are then
    /// taken from the rows that it gives.
    pub fn function(mut self, name: impl Into<String>, version: u32) -> Self {
        self.recipe.function = Some((name.into(), version));
        self
    }
}

type MapFn = dyn Fn(&[u8]) -> Result<Vec<Vec<u8>>> + Send + Sync;

/// Turns one row of a base space into none, one or many rows of a view.
///
/// Give it to every member, since any of them may come to build the view. It must be quick, and
/// give the same rows whenever it gets the same row: the builder runs it on a changed row's before
/// image to learn what to remove. To change what it does, give it a new version.
#[derive(Clone)]
pub struct ViewFunction {
    pub(crate) id: (String, u32),
    map: Arc<MapFn>,
}

impl ViewFunction {
    /// `map` returns anything that iterates, such as an `Option` or a `Vec`. An error, a panic or a
    /// row that does not decode as a `T` raises an alert that names the row.
    pub fn new<T, I, E>(
        name: impl Into<String>,
        version: u32,
        map: impl Fn(T) -> Result<I, E> + Send + Sync + 'static,
    ) -> Self
    where
        T: DeserializeOwned + 'static,
        I: IntoIterator<Item: Serialize + 'static>,
        E: fmt::Display,
    {
        let map = move |row: &[u8]| {
            let failed = |cause: E| Error::of(ErrorKind::Aborted, cause.to_string());
            map(decode_exact(row)?)
                .map_err(failed)?
                .into_iter()
                .map(|row| encode_exact(&row))
                .collect()
        };
        Self { id: (name.into(), version), map: Arc::new(map) }
    }

    #[doc(hidden)]
    pub fn id(&self) -> &(String, u32) {
        &self.id
    }

    pub(crate) fn run(&self, row: &[u8]) -> Result<Vec<Vec<u8>>> {
        catch_panic(|| (self.map)(row))
    }
}

impl fmt::Debug for ViewFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ViewFunction").field(&self.id.0).field(&self.id.1).finish()
    }
}
