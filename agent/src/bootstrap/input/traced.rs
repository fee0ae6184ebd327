//! Text that a script puts together, in which each line knows where the user wrote it.

use super::encoding::SIZE_LIMIT;
use crate::bootstrap::problem::{Place, Problems, Text};
use crate::text::UNKNOWN;

#[derive(Clone, Debug, Default)]
pub struct Traced {
    body: String,
    /// One for each line.
    places: Vec<Place>,
}

impl Traced {
    pub fn of(text: &Text) -> Self {
        Self::starting(&text.body, &Place::within(text.clone()))
    }

    /// Text whose lines stand one below the other, from `first` on.
    pub fn starting(text: &str, first: &Place) -> Self {
        let mut traced = Self::default();
        for (index, line) in text.split_inclusive('\n').enumerate() {
            traced.push(line, &first.down(index));
        }
        traced
    }

    /// Text that all comes from one line.
    pub fn at(text: &str, place: &Place) -> Self {
        let mut traced = Self::default();
        traced.push(text, place);
        traced
    }

    /// Stands for any number of lines that only the instance will know.
    pub fn unknown(place: &Place) -> Self {
        Self::at(&format!("{UNKNOWN}\n"), place)
    }

    /// What would pass the size limit is left out.
    pub fn push(&mut self, text: &str, place: &Place) {
        if self.body.len() + text.len() > SIZE_LIMIT {
            return;
        }
        for line in text.split_inclusive('\n') {
            if self.body.is_empty() || self.body.ends_with('\n') {
                self.places.push(place.clone());
            }
            self.body.push_str(line);
        }
    }

    pub fn append(&mut self, later: &Self) {
        for (line, place) in later.lines() {
            self.push(line, place);
        }
    }

    pub fn body(&self) -> &str {
        &self.body
    }

    /// Each with its line end.
    pub fn lines(&self) -> impl Iterator<Item = (&str, &Place)> {
        self.body.split_inclusive('\n').zip(&self.places)
    }

    pub fn map_lines(&self, mut change: impl FnMut(&str) -> String) -> Self {
        let mut changed = Self::default();
        for (line, place) in self.lines() {
            changed.push(&change(line), place);
        }
        changed
    }

    /// The place of a line that is counted from zero, or of the last one.
    pub fn place(&self, index: usize) -> Place {
        let place = self.places.get(index).or(self.places.last());
        place.cloned().unwrap_or_default()
    }

    /// Where a place that a parser gave for [`Self::body`] really is.
    pub fn trace(&self, place: &Place) -> Place {
        self.place(place.line().map_or(0, |line| line.saturating_sub(1)))
    }

    /// Runs a check on the text, and moves its problems to the user's lines.
    pub fn check<T>(
        &self,
        problems: &mut Problems,
        check: impl FnOnce(&Text, &mut Problems) -> T,
    ) -> T {
        let mut found = Problems::default();
        let result = check(&Text::new("text", &self.body), &mut found);
        for problem in found.0 {
            problems.add(
                problem.severity,
                &self.trace(&problem.place),
                problem.message,
            );
        }
        result
    }

    /// Whether whole lines are unknown, rather than values within them.
    pub fn has_unknown_lines(&self) -> bool {
        self.body.lines().any(is_unknown_line)
    }

    pub fn with_unknown_lines_blank(&self) -> Self {
        self.map_lines(|line| if is_unknown_line(line) { "\n" } else { line }.to_owned())
    }
}

fn is_unknown_line(line: &str) -> bool {
    line.trim_start().starts_with(UNKNOWN) && !line.contains([':', '='])
}
