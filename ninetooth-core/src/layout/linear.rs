//! Linear maps between vectors of bits, where addition is XOR.

/// Sends bit `i` of its input to `columns[i]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LinearMap {
    columns: Vec<u64>,
}

/// Input bits `from..from + length`, moved to start at bit `to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub from: u32,
    pub to: u32,
    pub length: u32,
}

/// The set bits of a mask, each as a mask, lowest first.
pub fn bits(mask: u64) -> impl Iterator<Item = u64> {
    (0..u64::BITS - mask.leading_zeros()).map(|bit| 1 << bit).filter(move |bit| mask & bit != 0)
}

impl LinearMap {
    pub fn new(columns: Vec<u64>) -> LinearMap {
        LinearMap { columns }
    }

    pub fn columns(&self) -> &[u64] {
        &self.columns
    }

    /// The bits that any output has.
    pub fn support(&self) -> u64 {
        self.columns.iter().fold(0, |all, column| all | column)
    }

    pub fn apply(&self, input: u64) -> u64 {
        let chosen = self.columns.iter().enumerate().filter(|(bit, _)| input >> bit & 1 == 1);
        chosen.fold(0, |sum, (_, column)| sum ^ column)
    }

    /// The output for each input in turn.
    pub fn image(&self) -> impl Iterator<Item = u64> {
        (0..1 << self.columns.len()).map(|input| self.apply(input))
    }

    /// This map, followed by another.
    pub fn then(&self, next: &LinearMap) -> LinearMap {
        LinearMap::new(self.columns.iter().map(|&column| next.apply(column)).collect())
    }

    /// An input that gives `output`, by Gaussian elimination.
    pub fn preimage(&self, output: u64) -> Option<u64> {
        // Outputs with distinct leading bits, each with the input that gives it.
        let mut basis: Vec<(u64, u64)> = Vec::new();
        let eliminate = |basis: &[(u64, u64)], start: (u64, u64)| {
            basis.iter().fold(start, |(output, input), pivot| match output ^ pivot.0 < output {
                true => (output ^ pivot.0, input ^ pivot.1),
                false => (output, input),
            })
        };
        for (bit, &column) in self.columns.iter().enumerate() {
            basis.push(eliminate(&basis, (column, 1 << bit)));
        }
        let (rest, input) = eliminate(&basis, (output, 0));
        (rest == 0).then_some(input)
    }

    /// The map as an XOR of shifted fields, which is how code computes it.
    pub fn fields(&self) -> Vec<Field> {
        let mut fields: Vec<Field> = Vec::new();
        for (from, &column) in (0..).zip(&self.columns) {
            for to in bits(column).map(u64::trailing_zeros) {
                match fields.iter_mut().find(|f| (f.from + f.length, f.to + f.length) == (from, to))
                {
                    Some(field) => field.length += 1,
                    None => fields.push(Field { from, to, length: 1 }),
                }
            }
        }
        fields
    }
}
