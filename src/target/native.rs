//! Column blocks in ClickHouse's Native format. Buffers are reused, and no value allocates.

use bytes::Bytes;

use crate::schema::clickhouse::types::Integer;

/// A value of this size is sent from where it is, in slices no longer than this.
pub const LARGE_VALUE: usize = 4 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NativeType {
    Integer(Integer),
    Float64,
    String,
}

#[derive(Debug, Clone)]
pub struct Field {
    pub name: String,
    pub kind: NativeType,
    pub nullable: bool,
}

impl Field {
    pub fn type_name(&self) -> String {
        let base = match self.kind {
            NativeType::Integer(integer) => integer.to_string(),
            NativeType::Float64 => "Float64".into(),
            NativeType::String => "String".into(),
        };
        if self.nullable { format!("Nullable({base})") } else { base }
    }
}

pub struct Column {
    field: Field,
    nulls: Vec<u8>,
    data: Vec<u8>,
    /// A value that follows the data. Its row is the block's last.
    large: Bytes,
}

/// Each `push` says whether the column can hold such a value.
impl Column {
    #[inline]
    pub fn push_null(&mut self) -> bool {
        self.nulls.push(1);
        match self.field.kind {
            NativeType::Integer(integer) => self.put_integer(0, integer),
            NativeType::Float64 => self.data.extend_from_slice(&[0; 8]),
            NativeType::String => self.data.push(0),
        }
        self.field.nullable
    }

    /// Takes the two's complement bits, so one function serves both signs.
    #[inline]
    pub fn push_integer(&mut self, bits: u64) -> bool {
        let NativeType::Integer(integer) = self.field.kind else { return false };
        self.mark_present();
        self.put_integer(bits, integer);
        true
    }

    #[inline]
    pub fn push_float(&mut self, value: f64) -> bool {
        self.mark_present();
        self.data.extend_from_slice(&value.to_le_bytes());
        self.field.kind == NativeType::Float64
    }

    #[inline]
    pub fn push_bytes(&mut self, value: &[u8]) -> bool {
        self.mark_present();
        put_string(&mut self.data, value);
        self.field.kind == NativeType::String
    }

    pub fn push_large(&mut self, value: Vec<u8>) -> bool {
        self.mark_present();
        put_varint(&mut self.data, value.len() as u64);
        self.large = value.into();
        self.field.kind == NativeType::String
    }

    #[inline]
    fn mark_present(&mut self) {
        if self.field.nullable {
            self.nulls.push(0);
        }
    }

    #[inline]
    fn put_integer(&mut self, bits: u64, integer: Integer) {
        let end = self.data.len() + usize::from(integer.bits / 8);
        self.data.extend_from_slice(&bits.to_le_bytes());
        self.data.truncate(end);
    }
}

pub struct Block {
    pub columns: Vec<Column>,
    pub rows: u64,
}

impl Block {
    pub fn new(fields: &[Field]) -> Self {
        let column = |field: &Field| Column {
            field: field.clone(),
            nulls: Vec::new(),
            data: Vec::new(),
            large: Bytes::new(),
        };
        Self { columns: fields.iter().map(column).collect(), rows: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.columns.iter().map(|column| column.nulls.len() + column.data.len()).sum()
    }

    /// The encoded block, in pieces. This one is then empty, and keeps its buffers.
    pub fn take(&mut self) -> Vec<Bytes> {
        let (mut pieces, mut out) = (Vec::new(), Vec::with_capacity(self.bytes() + 64 * self.columns.len()));
        put_varint(&mut out, self.columns.len() as u64);
        put_varint(&mut out, std::mem::take(&mut self.rows));
        for column in &mut self.columns {
            put_string(&mut out, column.field.name.as_bytes());
            put_string(&mut out, column.field.type_name().as_bytes());
            out.append(&mut column.nulls);
            out.append(&mut column.data);
            let mut large = std::mem::take(&mut column.large);
            pieces.extend((!large.is_empty()).then(|| std::mem::take(&mut out).into()));
            while !large.is_empty() {
                pieces.push(large.split_to(large.len().min(LARGE_VALUE)));
            }
        }
        pieces.extend((!out.is_empty()).then(|| out.into()));
        pieces
    }
}

#[inline]
fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline]
fn put_string(out: &mut Vec<u8>, value: &[u8]) {
    put_varint(out, value.len() as u64);
    out.extend_from_slice(value);
}
