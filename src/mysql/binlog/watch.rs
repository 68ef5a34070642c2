//! What one scope takes from the binlog: the keys of its rows, or the reason why that is not enough.

use std::collections::{HashSet, VecDeque};

use super::image::{Field, Image, Layout};
use super::table::Parent;
use super::{Gap, Position};
use crate::mysql::changed::RowKey;
use crate::mysql::schema::SourceColumn;
use crate::mysql::types::{Kind, SourceType};

/// What a key costs beside its bytes, for each of its columns and once more for the set.
const OVERHEAD: usize = 48;

#[derive(Clone)]
pub struct Column {
    /// Its place in the table.
    index: usize,
    kind: SourceType,
    labels: Vec<String>,
}

impl Column {
    pub fn of(column: &SourceColumn, among: &[SourceColumn]) -> Option<Self> {
        let labels = match SourceType::parse(&column.kind.text.replacen("set(", "enum(", 1), None).kind {
            Kind::Enum(labels) => labels,
            _ => Vec::new(),
        };
        // The catalog prints `?` for characters that it cannot show.
        let index = among.iter().position(|other| other.sql == column.sql)?;
        (!labels.iter().any(|label| label.contains('?'))).then(|| Self {
            index,
            kind: column.kind.clone(),
            labels,
        })
    }

    /// The value in the first image that has this column.
    fn read(&self, layout: &Layout, images: [&Image; 2]) -> Option<Vec<u8>> {
        match self.field(images)? {
            Field::Value(field) => layout.0[self.index].export(field, &self.kind, &self.labels),
            _ => None,
        }
    }

    fn field<'a>(&self, images: [&Image<'a>; 2]) -> Option<Field<'a>> {
        images.iter().filter_map(|image| image.get(self.index).copied()).find(|field| *field != Field::Absent)
    }
}

#[derive(Clone)]
pub struct Watch {
    pub from: Position,
    pub database: String,
    pub table: String,
    pub key: Vec<Column>,
    /// The tenant column and the tenant's bytes, where an image can be compared with them.
    pub tenant: Option<(Column, Vec<u8>)>,
    /// Whether an update of any column can bring a row into the scope, or take it out.
    pub filtered: bool,
    pub parents: Vec<Parent>,
    /// With more keys a reload is cheaper. `None` keeps no keys, and only counts.
    pub most_keys: Option<usize>,
}

#[derive(Default)]
pub struct Seen {
    pub keys: HashSet<RowKey>,
    /// A key from each of the last events, newest last.
    pub latest: VecDeque<RowKey>,
    /// The changes that can have brought a row into the scope, or taken one out.
    pub moves: u64,
    /// Whether a row was updated or deleted while it was surely in the scope.
    pub replaces: bool,
    pub gap: Option<Gap>,
    pub bytes: usize,
}

impl Seen {
    /// Keeps the first reason, and frees the keys.
    pub fn give_up(&mut self, gap: impl Into<Gap>) {
        *self = Self { gap: self.gap.take().or_else(|| Some(gap.into())), ..Self::default() };
    }
}

impl Watch {
    /// The database and name of its table, and of each parent.
    pub fn tables(&self) -> impl Iterator<Item = (&String, &String)> {
        let parents = self.parents.iter().map(|parent| (&parent.database, &parent.table));
        [(&self.database, &self.table)].into_iter().chain(parents)
    }

    /// Whether the row is in the scope. `None` if the images do not tell.
    fn holds(&self, layout: &Layout, images: [&Image; 2]) -> Option<bool> {
        match &self.tenant {
            _ if images[0].is_empty() => Some(false),
            None => Some(true),
            Some((column, _)) if column.field(images)? == Field::Null => Some(false),
            Some((column, tenant)) => Some(column.read(layout, images)? == *tenant),
        }
    }

    /// Takes note of one changed row. Gives a key of it, if it concerns the scope.
    pub fn note(&self, seen: &mut Seen, layout: &Layout, before: &Image, after: &Image) -> Option<RowKey> {
        let sides = [[before, before], [after, before]];
        let [was, is] = sides.map(|images| self.holds(layout, images));
        if seen.gap.is_some() || [was, is] == [Some(false); 2] {
            return None;
        }
        let keeps_tenant = |(column, _): &(Column, _)| after.get(column.index) == Some(&Field::Absent);
        let stays = !self.filtered
            && !before.is_empty()
            && ([was, is] == [Some(true); 2] || self.tenant.as_ref().is_some_and(keeps_tenant));
        seen.moves += u64::from(!stays);
        seen.replaces |= was == Some(true) && !self.filtered;
        let (most, mut last) = (self.most_keys?, None);
        for (images, _) in sides.into_iter().zip([was, is]).filter(|(_, holds)| *holds != Some(false)) {
            let Some(key) =
                self.key.iter().map(|column| column.read(layout, images)).collect::<Option<RowKey>>()
            else {
                seen.give_up("a row image in the binlog does not hold the table's key");
                return None;
            };
            if !seen.keys.contains(&key) {
                seen.bytes += OVERHEAD + key.iter().map(|part| OVERHEAD + part.len()).sum::<usize>();
                seen.keys.insert(key.clone());
            }
            last = Some(key);
        }
        if seen.keys.len() > most {
            seen.give_up(too_many(most));
            return None;
        }
        last
    }
}

pub fn too_many(keys: usize) -> Gap {
    format!("over {} changed, so a reload is cheaper", crate::console::rows(keys as u64))
}
