//! What one scope takes from the binlog: the keys of its rows, or the reason why that is not enough.

use std::collections::HashMap;
use std::sync::Arc;

use mysql::binlog::events::RowsEventData;

use super::image::{Field, Image, Layout};
use super::statement::{Effect, Statement, Xa};
use super::table::Parent;
use super::{Position, Reason};
use crate::schema::mysql::table::SourceColumn;
use crate::schema::mysql::types::{Kind, SourceType};
use crate::source::mysql::changed::RowKey;

/// What a key costs beside its bytes, for each of its columns and once more for the set.
const OVERHEAD: usize = 48;
/// The keys of one pass take no more memory than this, nor do those of one table.
pub const MOST_BYTES: usize = 48 << 20;
pub const TOO_MANY_BYTES: &str = "too many rows changed to keep their keys in memory";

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
        let index = among.iter().find(|other| other.sql == column.sql)?.declared.position;
        // The catalog prints `?` for characters that it cannot show.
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
    /// The XA transactions known to be prepared by then, each with whether it concerns the scope.
    pub open_xa: Vec<(String, bool)>,
    pub database: String,
    pub table: String,
    /// The catalog's columns, against which each logged row's shape is checked.
    pub columns: Arc<[SourceColumn]>,
    pub key: Vec<Column>,
    /// The tenant column and the tenant's bytes, where an image can be compared with them.
    pub tenant: Option<(Column, Vec<u8>)>,
    /// Whether an update of any column can bring a row into the scope, or take it out.
    pub filtered: bool,
    pub parents: Vec<Parent>,
    /// For each link on a child's way to its tenant: the parent's name, and its key if that can be read.
    pub links: Vec<(String, Option<Vec<Column>>)>,
    /// With more keys a reload is cheaper.
    pub most_keys: usize,
}

/// What the binlog says of one changed key.
#[derive(Debug, Clone, Copy)]
pub struct Fate {
    /// Whether a row with that key is sure to be left.
    pub exists: bool,
    /// Whether its row was in the scope at first, and has only been updated in place.
    pub stayed: bool,
}

#[derive(Clone, Default)]
pub struct Seen {
    pub keys: HashMap<RowKey, Fate>,
    /// The changes that can have taken a row out of the scope.
    pub removals: u64,
    /// Whether the table was written to, inside the scope or not.
    pub has_rows: bool,
    /// Whether it was built anew with the same rows.
    pub has_rebuild: bool,
    /// Whether a change of a parent may have cascaded into it.
    pub cascades: bool,
    /// The keys inserted into a child's parents, each with the place of its link. Such a row gives
    /// a tenant to any orphan that refers to it.
    pub new_parents: Vec<(usize, RowKey)>,
    /// Whether some of the logged changes may have been undone.
    pub has_rollback: bool,
    pub xa: XaTransactions,
    /// Why the keys were dropped, while the counting goes on.
    pub overflow: Option<Reason>,
    pub gap: Option<Reason>,
    pub bytes: usize,
}

/// An XA transaction's rows are logged when it is prepared, which may be long before its commit.
#[derive(Clone, Default)]
pub struct XaTransactions {
    /// Whether the transaction that is being read, XA or not, concerns the scope.
    pub is_touching: bool,
    /// Those that are prepared and still open, oldest first, each with whether it concerns the scope.
    pub open: Vec<(String, bool)>,
    /// Whether one has been committed whose rows we have not seen.
    pub committed_unseen: bool,
}

impl XaTransactions {
    pub fn unrelated(&self) -> Vec<String> {
        self.open.iter().filter(|(_, concerns)| !concerns).map(|(id, _)| id.clone()).collect()
    }

    pub fn holds_rows_back(&self) -> bool {
        self.open.iter().any(|(_, concerns)| *concerns)
    }

    /// Whether it concerned the scope, if that is known.
    fn close(&mut self, id: &str) -> Option<bool> {
        Some(self.open.remove(self.open.iter().position(|(open, _)| open == id)?).1)
    }
}

impl Seen {
    /// Keeps the first reason, and frees the keys.
    pub fn give_up(&mut self, gap: impl Into<Reason>) {
        *self = Self { gap: self.gap.take().or_else(|| Some(gap.into())), ..Self::default() };
    }

    /// The rows that were in the scope all along, and were only updated.
    pub fn stayed(&self) -> u64 {
        self.keys.values().filter(|fate| fate.stayed).count() as u64
    }

    pub fn drop_keys(&mut self, why: impl Into<Reason>) {
        (self.keys, self.bytes) = (HashMap::new(), 0);
        self.overflow.get_or_insert(why.into());
    }

    fn add(&mut self, key: RowKey, Fate { exists, stayed }: Fate) {
        let bytes = bytes_of(&key);
        let fate = self.keys.entry(key).or_insert_with(|| {
            self.bytes += bytes;
            Fate { exists, stayed }
        });
        *fate = Fate { exists, stayed: fate.stayed && stayed };
    }

    /// Takes in what the next pass saw. Unless those changes `are_visible`, a read may find their rows
    /// as they were before.
    pub fn absorb(&mut self, later: Self, are_visible: bool) {
        for (key, fate) in later.keys {
            let existed = self.keys.get(&key).is_none_or(|earlier| earlier.exists);
            self.add(key, Fate { exists: fate.exists && (are_visible || (fate.stayed && existed)), ..fate });
        }
        self.removals += later.removals;
        self.has_rows |= later.has_rows;
        self.has_rebuild |= later.has_rebuild;
        self.cascades |= later.cascades;
        self.new_parents.extend(later.new_parents);
        self.has_rollback |= later.has_rollback;
        let committed_unseen = self.xa.committed_unseen || later.xa.committed_unseen;
        self.xa = XaTransactions { committed_unseen, ..later.xa };
        self.overflow = self.overflow.take().or(later.overflow);
        self.gap = self.gap.take().or(later.gap);
    }
}

impl Watch {
    pub fn start(&self) -> Seen {
        let xa = XaTransactions { open: self.open_xa.clone(), ..XaTransactions::default() };
        Seen { xa, ..Seen::default() }
    }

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

    pub fn note_statement(&self, seen: &mut Seen, statement: &Statement) {
        match statement.xa() {
            Some(Xa::End(id)) => seen.xa.open.push((id.into(), seen.xa.is_touching)),
            Some(Xa::Rollback(id)) => seen.has_rollback |= seen.xa.close(id) == Some(true),
            Some(Xa::Commit(id)) => {
                seen.xa.committed_unseen |= seen.xa.close(id).is_none();
                // Its rows of other scopes may have been logged before our start.
                seen.has_rows = true;
            }
            None => {}
        }
        match statement.effect(&self.database, &self.table) {
            Effect::None => {}
            Effect::Rebuilt => seen.has_rebuild = true,
            Effect::RolledBack => seen.has_rollback |= seen.xa.is_touching,
            Effect::Unknown(gap) => return seen.give_up(gap),
        }
        // Its keys may have been others than they are now, and its rows of another shape.
        let is_changed =
            |parent: &Parent| matches!(statement.effect(&parent.database, &parent.table), Effect::Unknown(_));
        seen.cascades |= self.parents.iter().any(is_changed);
    }

    /// Takes note of rows inserted into a table, if it is a child's parent. `bytes` is what the keys of
    /// all scopes take. Where there is no room for these, they count as a cascade.
    pub fn note_parents(
        &self,
        seen: &mut Seen,
        table: &str,
        rows: (Option<&Layout>, &RowsEventData),
        bytes: &mut usize,
    ) {
        let Some(at) = self.links.iter().position(|(parent, _)| parent == table) else { return };
        let read = self.links[at].1.as_ref().zip(rows.0).and_then(|(columns, layout)| {
            layout.rows(rows.1, |_, row| {
                let has_room = *bytes < MOST_BYTES / 2 && seen.new_parents.len() < self.most_keys;
                let key: Option<RowKey> =
                    columns.iter().map(|column| column.read(layout, [row, row])).collect();
                match key.filter(|_| has_room && !seen.cascades) {
                    Some(key) => {
                        (seen.bytes, *bytes) = (seen.bytes + bytes_of(&key), *bytes + bytes_of(&key));
                        seen.new_parents.push((at, key));
                    }
                    None => seen.cascades = true,
                }
            })
        });
        seen.cascades |= read.is_none();
        seen.xa.is_touching = true;
    }

    /// Takes note of one changed row.
    pub fn note(&self, seen: &mut Seen, layout: &Layout, before: &Image, after: &Image) {
        let sides = [[before, before], [after, before]];
        let [was, is] = sides.map(|images| self.holds(layout, images));
        if seen.gap.is_some() || [was, is] == [Some(false); 2] {
            return;
        }
        let keeps_tenant = |(column, _): &(Column, _)| after.get(column.index) == Some(&Field::Absent);
        let stays = !self.filtered
            && !before.is_empty()
            && ([was, is] == [Some(true); 2] || self.tenant.as_ref().is_some_and(keeps_tenant));
        let was_in_scope = was == Some(true) && !self.filtered;
        seen.removals += u64::from(!stays && was != Some(false));
        seen.xa.is_touching = true;
        if seen.overflow.is_some() {
            return;
        }
        let key = |images, holds| match holds {
            Some(false) => Some(None),
            _ => self
                .key
                .iter()
                .map(|column| column.read(layout, images))
                .collect::<Option<RowKey>>()
                .map(Some),
        };
        let (Some(old), Some(new)) = (key(sides[0], was), key(sides[1], is)) else {
            return seen.give_up("a row image in the binlog does not hold the table's key");
        };
        let stayed = was_in_scope && stays && old == new;
        let old = old.filter(|old| Some(old) != new.as_ref());
        old.into_iter().for_each(|key| seen.add(key, Fate { exists: false, stayed }));
        new.into_iter().for_each(|key| seen.add(key, Fate { exists: true, stayed }));
        if seen.keys.len() > self.most_keys {
            seen.drop_keys(too_many(self.most_keys));
        }
    }
}

fn bytes_of(key: &RowKey) -> usize {
    OVERHEAD + key.iter().map(|part| OVERHEAD + part.len()).sum::<usize>()
}

pub fn too_many(keys: usize) -> Reason {
    format!("over {} changed, so a reload is cheaper", crate::console::rows(keys as u64))
}
