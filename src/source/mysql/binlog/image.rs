//! Walking the rows of one event. Only the fields that tell a row's key and tenant are kept.
//!
//! The driver's own reader builds every value of every row, which takes most of a round's time.

use mysql::binlog::events::{RowsEventData, TableMapEvent};
use mysql::consts::ColumnType;

use super::value::Stored;
use crate::schema::mysql::table::SourceColumn;

/// The columns of a table, as logged.
pub struct Layout(pub Vec<Stored>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Field<'a> {
    /// A minimal image leaves out what did not change.
    Absent,
    Null,
    Value(&'a [u8]),
}

/// A field for each column. It is empty before an insert, and after a delete.
pub type Image<'a> = Vec<Field<'a>>;

impl Layout {
    pub fn of(map: &TableMapEvent) -> Option<Self> {
        let column = |index| {
            let meta = map.get_column_metadata(index)?;
            let meta = [0, 1].map(|at| meta.get(at).copied().unwrap_or(0));
            Some(Stored {
                kind: map.get_column_type(index).ok()??,
                meta,
                nullable: *map.null_bitmask().get(index)?,
            })
        };
        (0..map.columns_count() as usize).map(column).collect::<Option<_>>().map(Self)
    }

    /// The first of the catalog's columns that is not logged where, and as, the catalog has it.
    pub fn misfit<'c>(&self, columns: &'c [SourceColumn]) -> Option<&'c SourceColumn> {
        columns
            .iter()
            .find(|column| self.0.get(column.declared.position).is_none_or(|logged| !logged.is(column)))
    }

    /// Calls `visit` with each row's images before and after. `None` if the event cannot be read.
    pub fn rows<'a>(
        &self,
        event: &'a RowsEventData<'a>,
        mut visit: impl FnMut(&Image<'a>, &Image<'a>),
    ) -> Option<()> {
        let [in_before, in_after] = [event.columns_before_image(), event.columns_after_image()].map(|bits| {
            bits.map(|bits| bits.iter_ones().take_while(|&index| index < self.0.len()).collect::<Vec<_>>())
        });
        let (mut data, mut before, mut after) = (event.rows_data(), Image::new(), Image::new());
        while !data.is_empty() {
            let left = data.len();
            if let Some(present) = &in_before {
                self.image(present, &mut data, &mut before)?;
            }
            if matches!(event, RowsEventData::PartialUpdateRowsEvent(_)) && data.split_off_first()? & 1 == 1 {
                // A bit for each JSON column says whether it holds a patch, which is as long as it says too.
                let json = self.0.iter().filter(|column| column.kind == ColumnType::MYSQL_TYPE_JSON);
                data.split_off(..json.count().div_ceil(8))?;
            }
            if let Some(present) = &in_after {
                self.image(present, &mut data, &mut after)?;
            }
            if data.len() == left {
                return None;
            }
            visit(&before, &after);
        }
        Some(())
    }

    fn image<'a>(&self, present: &[usize], data: &mut &'a [u8], image: &mut Image<'a>) -> Option<()> {
        let nulls = data.split_off(..present.len().div_ceil(8))?;
        image.resize(self.0.len(), Field::Absent);
        for (bit, &index) in present.iter().enumerate() {
            image[index] = match nulls[bit / 8] >> (bit % 8) & 1 {
                1 => Field::Null,
                _ => Field::Value(self.0[index].take(data)?),
            };
        }
        Some(())
    }
}
