//! The attribute `#[needs(..)]`. It has a crate of its own only because an attribute must.

use proc_macro::{Delimiter, Group, TokenStream, TokenTree};

/// Marks a test as ignored, with the reason, unless this machine has everything that is listed, as
/// in `#[needs(tarantool, vshard)]`. The build script of `bucketry-testkit` has the names.
#[proc_macro_attribute]
pub fn needs(names: TokenStream, test: TokenStream) -> TokenStream {
    let mut input = TokenStream::from(TokenTree::from(Group::new(Delimiter::Bracket, names)));
    input.extend(test);
    let mut call: TokenStream = "::bucketry_testkit::ignore_unless!".parse().unwrap();
    call.extend([TokenTree::from(Group::new(Delimiter::Brace, input))]);
    call
}
