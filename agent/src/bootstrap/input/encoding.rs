//! Undoes what tools and editors do to text: base64, gzip, UTF-16, CRLF and indentation.

use std::io::Read;

use base64::Engine;
use base64::engine::DecodePaddingMode;
use base64::engine::general_purpose::{GeneralPurpose, GeneralPurposeConfig};

use crate::text;
pub use crate::text::tidy;

/// The most that one input may be, or expand to.
pub const SIZE_LIMIT: usize = 1 << 20;
const LAYER_LIMIT: usize = 6;
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];

/// Ignores white space and missing padding.
pub fn base64(text: &[u8]) -> Option<Vec<u8>> {
    let config =
        GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let mut compact = text.to_vec();
    compact.retain(|byte| !byte.is_ascii_whitespace());
    GeneralPurpose::new(&base64::alphabet::STANDARD, config)
        .decode(compact)
        .ok()
}

/// What `bytes` stands for, if it is base64 of something readable. Any short
/// word is valid base64, so the result decides.
pub fn readable_base64(bytes: &[u8]) -> Option<Vec<u8>> {
    base64(bytes).filter(|inner| {
        let text = !inner.is_empty() && !text::decode(inner).1;
        text || inner.starts_with(GZIP_MAGIC) || inner.len() > 64
    })
}

/// Removes every layer of encoding, and says whether lines moved by that.
/// What gzip expands to is taken from `allowance`.
pub fn decode(bytes: &[u8], allowance: &mut usize) -> Result<(Vec<u8>, bool), String> {
    let mut bytes = bytes.to_vec();
    for layer in 0..=LAYER_LIMIT {
        bytes = without_byte_order_mark(bytes);
        if bytes.starts_with(GZIP_MAGIC) {
            bytes = gunzip(&bytes, allowance)?;
        } else if let Some(inner) = readable_base64(&bytes) {
            bytes = inner;
        } else {
            return Ok((bytes, layer > 0));
        }
    }
    Err(format!(
        "more than {LAYER_LIMIT} layers of base64 and gzip; encode it once"
    ))
}

pub fn gunzip(bytes: &[u8], allowance: &mut usize) -> Result<Vec<u8>, String> {
    let mut inner = Vec::new();
    let result = flate2::read::GzDecoder::new(bytes)
        .take(*allowance as u64 + 1)
        .read_to_end(&mut inner);
    let too_large = inner.len() > *allowance;
    *allowance = allowance.saturating_sub(inner.len());
    match result {
        Ok(_) if too_large => Err("expands past the limit of 1 MiB; make it smaller".into()),
        Ok(_) => Ok(inner),
        Err(error) => Err(format!("damaged gzip data ({error}); compress it again")),
    }
}

/// Marked text becomes plain UTF-8. Other bytes stay as they are, since a part of MIME may be binary.
fn without_byte_order_mark(bytes: Vec<u8>) -> Vec<u8> {
    match encoding_rs::Encoding::for_bom(&bytes) {
        Some(_) => text::decode(&bytes).0.into_owned().into_bytes(),
        None => bytes,
    }
}
