//! Globs: `*` is any run of characters, `/` and `.` included, and `?` is any one.

use memchr::memmem;

/// Whether `pattern` matches the whole of `text`.
pub fn matches(pattern: &str, text: &str) -> bool {
    // Most texts are shorter than the patterns that deny, and are turned away here.
    pattern.bytes().filter(|&byte| byte != b'*').count() <= text.len() && matches_where(pattern, text, |_| true)
}

/// Whether `wide` matches everything that `narrow` does. It can err only by saying no.
pub fn covers(wide: &str, narrow: &str) -> bool {
    matches_where(wide, narrow, |character| character != '*')
}

/// At most how many steps `pattern` takes for each byte of a text.
pub(crate) fn cost(pattern: &str) -> usize {
    if pattern.contains('?') { pattern.len() } else { 1 }
}

/// `text` without case, character for character. Lower case would not do: it depends on a letter's neighbours, can be
/// longer than what a `?` stands for, and keeps apart letters that a file system takes as one, such as `s` and `ſ`.
pub(crate) fn fold_case(text: &str) -> String {
    if text.is_ascii() {
        return text.to_ascii_lowercase();
    }
    let fold = |character: char| {
        let mut upper = character.to_uppercase();
        let upper = if upper.len() == 1 { upper.next().unwrap_or(character) } else { character };
        upper.to_lowercase().next().unwrap_or(character)
    };
    text.chars().map(fold).collect()
}

/// `one` says which characters a `?` may stand for.
fn matches_where(pattern: &str, text: &str, one: impl Fn(char) -> bool + Copy) -> bool {
    let Some(first_star) = pattern.bytes().position(|byte| byte == b'*') else {
        return strip(pattern.chars(), text.chars(), one).is_some_and(|rest| rest.as_str().is_empty());
    };
    let (start, starred) = pattern.split_at(first_star);
    let (middle, end) = starred.split_at(starred.bytes().rposition(|byte| byte == b'*').map_or(0, |star| star + 1));
    let Some(mut rest) = strip(start.chars(), text.chars(), one) else { return false };
    if strip(end.chars().rev(), rest.by_ref().rev(), one).is_none() {
        return false;
    }
    // Taking each piece at its first place leaves the most room for the next, so nothing is ever retried.
    let mut pieces = middle.split('*').filter(|piece| !piece.is_empty());
    pieces.try_fold(rest.as_str(), |rest, piece| after_first(piece, rest, one)).is_some()
}

/// What is left of `text` after `piece`, if it starts so.
fn strip<T>(mut piece: impl Iterator<Item = char>, mut text: T, one: impl Fn(char) -> bool) -> Option<T>
where
    T: Iterator<Item = char>,
{
    piece
        .all(|wanted| text.next().is_some_and(|found| if wanted == '?' { one(found) } else { found == wanted }))
        .then_some(text)
}

fn after_first<'t>(piece: &str, text: &'t str, one: impl Fn(char) -> bool + Copy) -> Option<&'t str> {
    if !piece.contains('?') {
        return text.get(memmem::find(text.as_bytes(), piece.as_bytes())? + piece.len()..);
    }
    text.char_indices().find_map(|(at, _)| Some(strip(piece.chars(), text.get(at..)?.chars(), one)?.as_str()))
}
