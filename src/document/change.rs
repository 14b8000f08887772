//! A change: one row's write or delete, waiting to be sent to the index.

use std::sync::Arc;

use compact_str::CompactString;

use super::Decoder;

/// The key's text, before the id's prefix, table part and hashing. Only the parts of a composite key are escaped.
pub type Key = CompactString;

/// The part of a document's address that depends on the row.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Default)]
pub struct Place {
    /// Set only if the index depends on the row. It may fail `check_index_name`.
    pub index: Option<CompactString>,
    pub routing: Option<CompactString>,
}

#[derive(Debug, Clone, Default)]
pub struct Places {
    /// Where the row goes. `None` for a delete.
    pub current: Option<Place>,
    /// Where its document must be deleted.
    pub vacated: Vec<Place>,
}

#[derive(Clone)]
pub enum Row {
    /// The row as logged, rendered only if no later change supersedes it.
    Image(Arc<Decoder>, Box<[u8]>),
    Rendered(Box<[u8]>),
}

impl Row {
    /// The bytes held on the heap.
    pub fn size(&self) -> usize {
        let (Self::Image(_, bytes) | Self::Rendered(bytes)) = self;
        bytes.len()
    }

    /// Appends the document, which holds no line break. After an error `out` is as it was.
    ///
    /// `index` is that of the row's [`Place`], because dated indices may want different forms.
    pub fn write(&self, index: Option<&str>, out: &mut Vec<u8>) -> anyhow::Result<()> {
        match self {
            Self::Image(decoder, image) => {
                let start = out.len();
                decoder.render(image, index, out).inspect_err(|_| out.truncate(start))
            }
            Self::Rendered(document) => {
                out.extend_from_slice(document);
                Ok(())
            }
        }
    }
}

pub struct Change {
    pub key: Key,
    /// `None` is a delete.
    pub row: Option<Row>,
    /// `None` for a plan with a fixed index and no routing.
    pub places: Option<Box<Places>>,
}

impl Change {
    pub(super) fn write(key: Key, row: Row, place: Option<Place>, vacated: Option<Place>) -> Self {
        let places = place.map(|place| Box::new(Places { current: Some(place), vacated: Vec::from_iter(vacated) }));
        Self { key, row: Some(row), places }
    }

    pub(super) fn delete(key: Key, place: Option<Place>) -> Self {
        Self { key, row: None, places: place.map(|place| Box::new(Places { current: None, vacated: vec![place] })) }
    }
}

pub enum Decoded {
    Change(Change),
    /// The binlog gives the row's key, but not all its values.
    Reread(Key),
    /// The binlog does not give the row's key, or the old place of its document.
    RereadTable,
}
