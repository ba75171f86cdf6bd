//! Cuts SQL into tokens and statements. It works on bytes, since a client chooses its encoding.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Word,
    QuotedName,
    /// A string in which a backslash is an ordinary character.
    String,
    EscapeString,
    DollarString,
    Number,
    Parameter,
    Symbol,
}

#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    pub class: Class,
    pub text: &'a [u8],
    pub start: usize,
}

impl Token<'_> {
    /// Whether it is this keyword or symbol.
    pub fn is(&self, word: &str) -> bool {
        self.text.eq_ignore_ascii_case(word.as_bytes())
    }

    pub fn is_any(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.is(word))
    }

    pub fn span(&self) -> Range<usize> {
        self.start..self.start + self.text.len()
    }

    /// The name that it spells, folded as PostgreSQL does.
    pub fn name(&self) -> Option<String> {
        let name = match self.class {
            Class::Word => self.text.to_ascii_lowercase(),
            Class::QuotedName => unquote(self.text, b'"', false)?,
            _ => return None,
        };
        Some(String::from_utf8_lossy(&name).into_owned())
    }

    /// The value of a string constant that is complete.
    pub fn string(&self) -> Option<Vec<u8>> {
        match (self.class, self.text) {
            (Class::String, text) => unquote(text, b'\'', false),
            (Class::EscapeString, [b'e' | b'E', text @ ..] | text) => unquote(text, b'\'', true),
            (Class::DollarString, text) => {
                let tag = &text[..text[1..].iter().position(|byte| *byte == b'$')? + 2];
                Some(text.strip_prefix(tag)?.strip_suffix(tag)?.to_vec())
            }
            _ => None,
        }
    }
}

fn unquote(text: &[u8], quote: u8, has_escapes: bool) -> Option<Vec<u8>> {
    let (mut rest, mut value) = (text.strip_prefix(&[quote])?.strip_suffix(&[quote])?, Vec::new());
    while let Some((&byte, after)) = rest.split_first() {
        rest = after;
        match byte {
            b'\\' if has_escapes => rest = unescape(rest, &mut value)?,
            _ if byte == quote => {
                rest = rest.strip_prefix(&[quote])?;
                value.push(quote);
            }
            _ => value.push(byte),
        }
    }
    Some(value)
}

/// Reads what follows a backslash, and returns the rest.
fn unescape<'a>(text: &'a [u8], value: &mut Vec<u8>) -> Option<&'a [u8]> {
    let number = |text: &'a [u8], radix, most| {
        let digits = text.iter().take(most).map_while(|byte| char::from(*byte).to_digit(radix));
        let (number, count) = digits.fold((0, 0), |(sum, n), digit| (sum * radix + digit, n + 1));
        (number, &text[count..])
    };
    let (byte, rest) = match text.split_first()? {
        (b'0'..=b'7', _) => number(text, 8, 3),
        (b'x', rest) if rest.first().is_some_and(u8::is_ascii_hexdigit) => number(rest, 16, 2),
        (letter @ (b'u' | b'U'), rest) => {
            let (code, rest) = number(rest, 16, if *letter == b'u' { 4 } else { 8 });
            value.extend(char::from_u32(code)?.encode_utf8(&mut [0; 4]).as_bytes());
            return Some(rest);
        }
        (b'b', rest) => (8, rest),
        (b't', rest) => (9, rest),
        (b'n', rest) => (10, rest),
        (b'v', rest) => (11, rest),
        (b'f', rest) => (12, rest),
        (b'r', rest) => (13, rest),
        (other, rest) => (u32::from(*other), rest),
    };
    value.push(byte as u8);
    Some(rest)
}

/// The tokens of some SQL, without its comments. A clone looks ahead.
#[derive(Clone)]
pub struct Lexer<'a> {
    sql: &'a [u8],
    at: usize,
    /// `standard_conforming_strings` is off.
    has_escapes: bool,
}

fn starts_word(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || byte == b'_' || byte >= 0x80
}

impl<'a> Lexer<'a> {
    pub fn new(sql: &'a [u8], has_escapes: bool) -> Self {
        Self { sql, at: 0, has_escapes }
    }

    pub fn offset(&self) -> usize {
        self.at
    }

    pub fn peek(&self) -> Option<Token<'a>> {
        self.clone().next()
    }

    /// Whether nothing but semicolons is left.
    pub fn is_done(&self) -> bool {
        self.clone().all(|token| token.is(";"))
    }

    /// Passes the keywords and symbols of `phrase`, separated by spaces, if they all come next.
    pub fn eat(&mut self, phrase: &str) -> bool {
        let mut ahead = self.clone();
        let matches = phrase.split(' ').all(|word| ahead.next().is_some_and(|it| it.is(word)));
        if matches {
            *self = ahead;
        }
        matches
    }

    /// Passes the first of these phrases that comes next.
    pub fn eat_any(&mut self, phrases: &[&'static str]) -> Option<&'static str> {
        phrases.iter().copied().find(|phrase| self.eat(phrase))
    }

    /// Passes a part in parentheses, if one comes next.
    pub fn skip_parentheses(&mut self) {
        let mut depth = usize::from(self.eat("("));
        while depth > 0
            && let Some(token) = self.next()
        {
            depth = depth + usize::from(token.is("(")) - usize::from(token.is(")"));
        }
    }

    /// Reads a name with its dots, such as a setting's.
    pub fn dotted_name(&mut self) -> Option<String> {
        let mut name = self.next()?.name()?;
        while self.eat(".") {
            name = format!("{name}.{}", self.next()?.name()?);
        }
        Some(name.to_ascii_lowercase())
    }

    /// Returns the next statement that is not empty, without its semicolon.
    pub fn statement(&mut self) -> Option<Range<usize>> {
        let first = self.find(|token| !token.is(";"))?;
        let (mut previous, mut parentheses, mut blocks) = (first, usize::from(first.is("(")), 0);
        for token in self.by_ref() {
            match token.text {
                b";" if parentheses + blocks == 0 => break,
                b"(" => parentheses += 1,
                b")" => parentheses = parentheses.saturating_sub(1),
                // The body of a function in standard SQL has statements of its own.
                _ if token.is("atomic") && previous.is("begin") && first.is("create") => blocks = 1,
                _ if blocks > 0 && token.is("case") => blocks += 1,
                _ if blocks > 0 && token.is("end") => blocks -= 1,
                _ => {}
            }
            previous = token;
        }
        Some(first.start..previous.span().end)
    }

    fn byte(&self, ahead: usize) -> Option<u8> {
        self.sql.get(self.at + ahead).copied()
    }

    fn skip_while(&mut self, test: impl Fn(u8) -> bool) {
        self.at += self.sql[self.at..].iter().take_while(|byte| test(**byte)).count();
    }

    /// Passes a comment. One that does not end is left to the server to refuse.
    fn skip_comment(&mut self) -> bool {
        let mut depth = 0;
        while let Some(pair) = self.sql.get(self.at..self.at + 2) {
            self.at += if matches!(pair, b"/*" | b"*/") { 2 } else { 1 };
            depth += i64::from(pair == b"/*") - i64::from(pair == b"*/");
            if depth == 0 {
                return true;
            }
        }
        self.at = self.sql.len();
        false
    }

    fn skip_quoted(&mut self, quote: u8, has_escapes: bool) {
        self.at += 1;
        while let Some(byte) = self.byte(0) {
            let is_pair =
                byte == b'\\' && has_escapes || byte == quote && self.byte(1) == Some(quote);
            self.at = self.sql.len().min(self.at + 1 + usize::from(is_pair));
            if byte == quote && !is_pair {
                return;
            }
        }
    }

    fn after_dollar(&mut self) -> Class {
        let start = self.at;
        self.at += 1;
        if self.byte(0).is_some_and(|byte| byte.is_ascii_digit()) {
            self.skip_while(|byte| byte.is_ascii_digit());
            return Class::Parameter;
        }
        self.skip_while(|byte| starts_word(byte) || byte.is_ascii_digit());
        if self.byte(0) != Some(b'$') {
            return Class::Symbol;
        }
        let (tag, body) = self.sql[start..].split_at(self.at + 1 - start);
        let end = body.windows(tag.len()).position(|it| it[0] == b'$' && it == tag);
        self.at = end.map_or(self.sql.len(), |end| start + end + 2 * tag.len());
        Class::DollarString
    }
}

impl<'a> Iterator for Lexer<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        loop {
            self.skip_while(|byte| byte.is_ascii_whitespace() || byte == 0x0b);
            let start = self.at;
            let class = match (self.byte(0)?, self.byte(1)) {
                (b'-', Some(b'-')) => {
                    self.skip_while(|byte| byte != b'\n' && byte != b'\r');
                    continue;
                }
                (b'/', Some(b'*')) => match self.skip_comment() {
                    true => continue,
                    false => Class::Symbol,
                },
                (b'e' | b'E', Some(b'\'')) => {
                    self.at += 1;
                    self.skip_quoted(b'\'', true);
                    Class::EscapeString
                }
                (b'\'', _) => {
                    self.skip_quoted(b'\'', self.has_escapes);
                    if self.has_escapes { Class::EscapeString } else { Class::String }
                }
                (b'"', _) => {
                    self.skip_quoted(b'"', false);
                    Class::QuotedName
                }
                (b'$', _) => self.after_dollar(),
                (b'0'..=b'9', _) => {
                    self.skip_while(|byte| byte.is_ascii_digit() || byte == b'.');
                    Class::Number
                }
                (byte, _) if starts_word(byte) => {
                    self.skip_while(|it| starts_word(it) || it.is_ascii_digit() || it == b'$');
                    Class::Word
                }
                _ => {
                    self.at += 1;
                    Class::Symbol
                }
            };
            return Some(Token { class, text: &self.sql[start..self.at], start });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_semicolon_ends_a_statement_only_outside_quotes_comments_and_bodies() {
        let statements = [
            r#"SELECT ';''', E'\';', "a;""", $x$;$$;$x$, a$b$, $1 /* ; /* ; */ ; */ + 1"#,
            "CREATE RULE r AS ON INSERT TO t DO (SELECT 1; SELECT 2)",
            "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; END",
            r"SELECT '\'",
            "BEGIN",
            "SELECT 'open; SELECT 2",
        ];
        let sql = statements.join(" ; -- ;\n;");
        let mut lexer = Lexer::new(sql.as_bytes(), false);
        let found = std::iter::from_fn(|| lexer.statement()).map(|span| &sql[span]);
        assert_eq!(Vec::from_iter(found), statements);
    }

    #[test]
    fn a_string_has_the_value_that_postgresql_gives_it() {
        for (sql, has_escapes, value) in [
            (r"'a''\n'", false, Some(r"a'\n")),
            (r"'a\'\n'", true, Some("a'\n")),
            (r"e'\x41\102\u00e9\\'", false, Some("ABé\\")),
            ("$q$a$$'$q$", false, Some("a$$'")),
            ("'open", false, None),
            ("'open''", false, None),
            ("$$", false, None),
        ] {
            let found = Lexer::new(sql.as_bytes(), has_escapes).next().unwrap().string();
            assert_eq!(found.as_deref(), value.map(str::as_bytes), "{sql}");
        }
    }
}
